"""The file from which pytest's --lf learns which tests have failed."""

import json
from pathlib import Path

from pytest_torchguard.system.files import write_atomically


def mark_failed(path: Path, tests: list[str]) -> None:
    failed = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    write_atomically(path, json.dumps({**failed, **dict.fromkeys(tests, True)}, indent=2))
