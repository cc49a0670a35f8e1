import re
import shutil
from pathlib import Path

import pytest
from harness import LEAK

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.plugin import marks, options
from pytest_torchguard.exit import signatures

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
    text = (ROOT / "docs/kinds.md").read_text()
    exits = [value.name for value in vars(signatures).values() if isinstance(value, signatures.Signature)]
    assert [name for kind in KINDS.values() for name in kind.check_names if f"`{name}`" not in text] == []
    assert first_column("exit.md") == set(exits)


def test_formats_page_lists_every_json_field(suite):
    report = suite.write(LEAK).guarded().report
    assert first_column("formats.md", until="## Baseline") == {*report, *report["findings"][0]}


def test_contributing_pages_kind_works_as_written(suite):
    # `python -m pytest` imports the copy, because it is in the current folder.
    kinds = shutil.copytree(ROOT / "pytest_torchguard", suite.path / "pytest_torchguard") / "kinds"
    example = re.search(r"## Adding a kind.*?```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (kinds / "folder.py").write_text(example[1])
    (kinds / "__init__.py").write_text((kinds / "__init__.py").read_text().replace('"exit",', '"folder", "exit",'))
    suite.write("""
        import os, tempfile
        def test_leaks(tmp_path): tempfile.mkdtemp(dir=tmp_path)
        def test_clean(tmp_path): os.rmdir(tempfile.mkdtemp(dir=tmp_path))
    """)
    assert suite.guarded("test_it.py").verdicts == [("test_leaks", "fail", "folder")]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
