"""Finding and reading the JSON reports that a user names."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_torchguard.model import Run, in_bytes
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.report.json_report import parse

#: Enough for several million tests.
_MOST_BYTES = 1 << 30


def expanded(patterns: Iterable[str]) -> Iterator[Path]:
    """Windows' shells leave patterns to the program, and so does any shell for one in quotes."""
    for pattern in patterns:
        matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise BadInput(f"{pattern}: no such report.")
        yield from map(Path, matches)


def read_reports(paths: Iterable[Path]) -> dict[str, Run]:
    """By name. One that is given twice, or under two names, counts once."""
    runs, seen = {}, set()
    for path in sorted(set(paths), key=lambda path: (len(str(path)), path)):
        name, data = path.as_posix(), _read(path)
        if (digest := hashlib.sha256(data).digest()) not in seen:
            seen.add(digest)
            runs[name] = parse(data, name)
    return runs


def _read(path: Path) -> bytes:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Give its reports, as in '{(path / '**/*.json').as_posix()}'.")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadInput(f"{path}: a report can't be larger than {in_bytes(_MOST_BYTES)}. Is this the right file?")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: can't read the report: {error.strerror}") from None
