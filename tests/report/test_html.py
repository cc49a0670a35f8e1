import html
import os
import re
import shutil

import pytest
from harness import LEAK, XDIST

from pytest_torchguard.__main__ import main
from pytest_torchguard.model import Finding, Level, Owner, Run, Sample
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.html_report import render

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

OFFLINE = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")
ATTACK = "</script><img src=x onerror=alert(1)>"
A_LEAK = Finding("fd", "fail", Owner("test", "test_opens"), "1 file", "file")


def rendered(suite, fragment=""):
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={suite.path / 'profile'}", *OFFLINE]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    output = suite.command(CHROMIUM, *flags, "--dump-dom", (suite.path / "report.html").as_uri() + fragment).output
    return re.sub(r"<script.*?</script>", "", output, flags=re.DOTALL)


def test_each_worker_has_a_timeline_whose_step_leads_to_its_finding(suite):
    leaky = f"import pytest\nKEPT = []\ndef test_a(): pass\n@pytest.mark.parametrize('name', [{ATTACK!r}])\n"
    suite.write(leaky + "def test_leaks(name): KEPT.append(open(__file__))").write("def test_b(): pass", "test_b.py")
    suite.guarded("--torchguard-html=report.html", *XDIST)
    page = rendered(suite, "#finding-0")
    assert re.findall(r"<h2>(gw\d)", page) == ["gw0", "gw1"]
    assert re.findall(r'class="step fail" href="(.*?)"', page) == ["#finding-0"]
    assert re.search(r'<path d="M0 90H1.5V10H2"', page)
    assert len(re.findall(r"Host memory<small>in use: [1-9][\d.]* MiB", page)) == 2
    assert re.search(r'<details id="finding-0" class="fail" open', page)
    assert f"test_leaks[{html.escape(ATTACK)}]<small>" in page
    assert not re.search(r"(src|href)=\"?(http|//)", (suite.path / "report.html").read_text())


def test_only_a_memory_note_has_its_dot_on_host_memory(suite):
    note = Finding("memory", "note", Owner("test", "test_keeps"), "1 tensor", "host_memory")
    samples = [
        Sample("pytest", "test_clean", {"memory": Level(100 << 20, 120 << 20)}, []),
        Sample("pytest", "test_opens", {"memory": Level(101 << 20, 120 << 20)}, [A_LEAK.identity]),
        Sample("pytest", "test_keeps", {"memory": Level(200 << 20, 400 << 20)}, []),
    ]
    (suite.path / "report.html").write_text(render(Run([A_LEAK], [note], samples=samples), Settings(suite.path)))
    row = rendered(suite).partition("Host memory")[2]
    assert row.startswith("<small>in use: 100.0 MiB to 200.0 MiB</small><small>in RAM (dashed): 120.0 MiB to 400.0 MiB")
    assert row.count("<path") == 2
    assert re.findall(r'class="step (\w+)"', row) == ["note"]


def test_page_does_not_grow_an_element_for_each_of_20000_tests(suite):
    finding = Finding("fd", "fail", Owner("test", "test_9"), "1 file", "file")
    samples = [
        Sample("pytest", f"test_{n}", {"fd": Level(n // 100)}, [finding.identity] if n == 9 else [])
        for n in range(20_000)
    ]
    run = Run([finding], guarded=20_000, samples=samples)
    (suite.path / "report.html").write_text(render(run, Settings(suite.path)))
    page = rendered(suite)
    assert "20000 tests, in the order run" in page
    assert page.count("<") < 200


def test_merged_page_opens_with_the_verdict_and_has_the_runs_and_the_stale_entries(suite):
    entries = [f"test_it.py::{test} | fd | lib.py | {ATTACK} | 1 file" for test in ("test_clean", "test_skips")]
    suite.write("\n".join(["torchguard baseline, format 3", *entries]), "known.txt")
    suite.write(LEAK + "import pytest\ndef test_skips(): pytest.skip()")
    for leg in "linux", "mac":
        suite.plain("--torchguard", f"--torchguard-json={leg}.json")
    main(["merge", "*.json", "--baseline=known.txt", "--strict", "--html=report.html"])
    page = rendered(suite)
    assert '<h1 id="verdict" class="fail">Failed: 1 leak; --strict refuses 1 stale baseline entry</h1>' in page
    assert f"pytest {pytest.__version__}" in re.search(r'id="versions">(.*?)<', page)[1]
    assert re.findall(r"<tr><td>(\w+.json)</td><td>complete</td><td>3</td>", page) == ["linux.json", "mac.json"]
    stale, unconfirmed = page.partition("Stale baseline entries (1)")[2].split("can't be confirmed as stale (1)")
    assert html.escape(entries[0]) in stale
    assert f"{html.escape(entries[1])}</td><td>test_it.py::test_skips was skipped" in unconfirmed
    assert (page.count("<details"), "<small>in linux.json, mac.json</small>" in page) == (1, True)


@pytest.mark.parametrize(
    ("run", "flags", "verdict"),
    [
        (Run(guarded=1, complete=True), {}, "Passed"),
        (Run(guarded=1), {}, "Incomplete"),
        (Run(complete=True), {}, "No test was guarded"),
        (Run([A_LEAK], guarded=1, complete=True), {}, "Failed: 1 leak"),
        (Run([A_LEAK], guarded=1, complete=True), {"report_only": True}, "Report only. It would fail for 1 leak"),
    ],
)
def test_verdict_of_one_run(tmp_path, run, flags, verdict):
    assert re.search(rf'"verdict":\["\w+","{verdict}', render(run, Settings(tmp_path, **flags)))
