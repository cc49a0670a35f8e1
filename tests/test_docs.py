import re
import shutil
from pathlib import Path

import pytest
from harness import LEAK

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.plugin import marks, options
from pytest_torchguard.system.exits import SIGNATURES

ROOT = Path(__file__).parents[1]
FOLDERS_WITH_PAGES = "", "docs/", "benchmarks/", "conftest_examples/", "conftest_examples/*/"
PAGES = sorted(page for folder in FOLDERS_WITH_PAGES for page in ROOT.glob(f"{folder}*.md"))


def section(page, title):
    return re.search(rf"(?ms)^#+ {title}$.*?(?=^## |\Z)", (ROOT / "docs" / page).read_text())[0]


def first_column(text):
    return {name for cell in re.findall(r"(?m)^\| (`.*?) \|", text) for name in re.findall(r"`([\w.-]+)[^`]*`", cell)}


def test_reference_lists_the_real_options_and_no_page_names_another(suite):
    help_text = suite.plain("--help").output
    real = set(re.findall(r"^  (--(?:no-)?torchguard[\w-]*|torchguard\w*)", help_text, re.MULTILINE))
    assert {*options.INI_VALUES, *options.INI_RULES, "--torchguard-json"} <= real
    assert first_column(section("reference.md", "Options")) == real | {*marks._ARGUMENTS}
    named = (name for page in PAGES for name in re.findall(r"--torchguard[\w-]*|\btorchguard_\w+", page.read_text()))
    assert set(named) <= real


def test_manual_lists_every_kind_and_check():
    kinds, exits = section("reference.md", "Kinds"), section("exit.md", "A crash at exit")
    assert first_column(kinds.partition("###")[0]) == set(KINDS)
    assert [name for kind in KINDS.values() for name in kind.check_names() if f"`{name}`" not in kinds + exits] == []
    assert first_column(exits) == {signature.name for signature in SIGNATURES}


def test_reference_lists_every_json_field(suite):
    report = suite.write(LEAK).guarded().report
    assert first_column(section("reference.md", "JSON report")) == {*report, *report["findings"][0]}


def test_nothing_advises_installing_the_package_by_its_name():
    """It is not on PyPI, so that name could lead to anyone's code."""
    files = [*PAGES, *ROOT.glob("pytest_torchguard/**/*.py"), *ROOT.glob("conftest_examples/*/.github/**/*.yml")]
    assert [file for file in files if re.search(r"install\W+pytest.torchguard", file.read_text())] == []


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
