"""Which of the tests, fixtures and files that a baseline names are gone from the project's source."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from pytest_torchguard.model import Coverage
from pytest_torchguard.policy.coverage import Covered, name_in_source
from pytest_torchguard.policy.entries import Entry
from pytest_torchguard.system.source_files import is_in_project


def deleted_names(entries: Iterable[Entry], coverage: Coverage, root: Path) -> dict[str, bool]:
    """For `Coverage.deleted`. The run looks, because a merge may not have the files."""
    has_seen = Covered(coverage).has_seen

    def is_deleted(name: str) -> bool:
        file, *names = name.split("::")
        if not (is_in_project(file) and (names or file.endswith(".py"))):
            return False
        if not (root / file).exists():
            return not _is_installed(file)
        if not names or "." in names[-1]:
            return False  # a dotted name is a doctest, which only some runs collect
        paths = ["::".join([file, *names[:depth]]) for depth in range(len(names) + 1)]
        missing = [
            each
            for each, parent, path in zip(names, paths, paths[1:], strict=False)
            if parent in coverage.collected and not has_seen(path) and path not in coverage.left_out
        ]
        if missing in (["setUpClass"], ["setup_class"], ["setup_module"]):
            return False  # these may be inherited, or spelt in another way
        # Fixtures are not collected, so the file's text has the last word.
        looked_at = bool(missing) or Path(file).name == "conftest.py"
        word = re.escape(missing[0] if missing else names[-1])
        return looked_at and not re.search(rf"\b{word}\b", (root / file).read_text(errors="replace"))

    return {name: is_deleted(name) for name in {*map(name_in_source, entries)} if not has_seen(name)}


def _is_installed(file: str) -> bool:
    """Whether `src/shards/io.py`, say, is missing only because the run uses the installed package."""
    parts = file.split("/")
    folders = [Path(folder) for folder in sys.path if folder.endswith("-packages")]
    return any(folder.joinpath(*parts[start:]).exists() for folder in folders for start in range(len(parts) - 1))
