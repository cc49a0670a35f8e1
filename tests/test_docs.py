import re
import shutil
from pathlib import Path

import pytest
from harness import LEAK

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.plugin import marks, options
from pytest_torchguard.system.exits import SIGNATURES

ROOT = Path(__file__).parents[1]


def first_column(page, until="\0"):
    text = (ROOT / "docs" / page).read_text().partition(until)[0]
    return set(re.findall(r"^\| `([\w.-]+)[^`]*`", text, re.MULTILINE))


def test_options_page_lists_the_real_options(suite):
    help_text = suite.plain("--help").output
    real = set(re.findall(r"^  (--(?:no-)?torchguard[\w-]*|torchguard\w*)", help_text, re.MULTILINE))
    assert {*options.INI_VALUES, *options.INI_RULES, "--torchguard-json"} <= real
    assert first_column("options.md") == real | {*marks._ARGUMENTS, "fail", "warn", "note"}


def test_kinds_page_lists_every_kind_and_check():
    assert first_column("kinds.md") == set(KINDS)
    text = (ROOT / "docs/kinds.md").read_text() + (ROOT / "docs/exit.md").read_text()
    exits = [signature.name for signature in SIGNATURES]
    assert [name for kind in KINDS.values() for name in kind.check_names() if f"`{name}`" not in text] == []
    assert first_column("exit.md") == set(exits) == set(KINDS["exit"].check_names()) - {"unread_status"}


def test_formats_page_lists_every_json_field(suite):
    report = suite.write(LEAK).guarded().report
    assert first_column("formats.md", until="## Baseline") == {*report, *report["findings"][0]}


@pytest.fixture
def with_contributing_pages_kind(suite, monkeypatch):
    monkeypatch.setitem(KINDS.started_by, "folder", "sys")  # this process reads the report
    # `python -m pytest` imports the copy, because it is in the current folder.
    kinds = shutil.copytree(ROOT / "pytest_torchguard", suite.path / "pytest_torchguard") / "kinds"
    example = re.search(r"## Adding a kind.*?```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (kinds / "folder.py").write_text(example[1])
    (kinds / "__init__.py").write_text((kinds / "__init__.py").read_text().replace('"exit",', '"folder", "exit",'))
    return suite


FOLDERS = """
    import multiprocessing, os, subprocess, sys, tempfile, pytest

    def leaks(parent): tempfile.mkdtemp(dir=parent)
    def clean(parent): os.rmdir(tempfile.mkdtemp(dir=parent))

    @pytest.fixture(params=[leaks, clean])
    def job(request): return request.param

    def test_here(job, tmp_path): job(tmp_path)

    @pytest.mark.forked
    def test_forked(job, tmp_path): job(tmp_path)

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_child(job, method, tmp_path):
        child = multiprocessing.get_context(method).Process(target=job, args=(tmp_path,))
        child.start()
        child.join()

    def test_script(job, tmp_path):
        subprocess.run([sys.executable, "-c", f"import test_it; test_it.{job.__name__}({str(tmp_path)!r})"], check=True)
"""


def test_contributing_pages_kind_works_as_written_in_every_process(with_contributing_pages_kind):
    result = with_contributing_pages_kind.write(FOLDERS).guarded(
        "test_it.py", "-ppytest_forked", "--torchguard-children"
    )
    tests = "child[leaks-fork]", "child[leaks-spawn]", "forked[leaks]", "here[leaks]", "script[leaks]"
    assert result.verdicts == [(f"test_{test}", "fail", "folder") for test in tests]
    assert result.report["switched_off"] == {}


def test_contributing_pages_map_has_the_layers_in_their_order():
    layers = re.search(r"layers = \[(.*?)]", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    rows = re.findall(r"^\| `(\w+)(?:/|\.py)` \|.*\|(.*)\|$", (ROOT / "CONTRIBUTING.md").read_text(), re.MULTILINE)
    assert [layer for layer, _ in rows] == re.findall(r"\w+", layers)
    files = [f"{layer}/{file}" for layer, start in rows for file in re.findall(r"`(.*?)`", start)]
    files += re.findall(rf"`((?:{'|'.join(dict(rows))})/[\w/]+\.py)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert [file for file in files if not (ROOT / "pytest_torchguard" / file).exists()] == ["kinds/folder.py"]


def anchors(page):
    """As GitHub makes them of the headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
