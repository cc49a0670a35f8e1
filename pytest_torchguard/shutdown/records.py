"""What a watched process and its watcher tell each other, through files in a private folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_torchguard.model import Frame, Owner
from pytest_torchguard.policy.rules import Rule
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.unmocked import unmocked

#: Tells a new interpreter its folder. It is removed at once, so that no nested pytest run takes it up.
FOLDER_VARIABLE = "_PYTEST_TORCHGUARD_FOLDER"


class Clue(NamedTuple):
    """Who registered a callback, started a thread or made an object, and where."""

    owner: Owner
    origin: Frame | None
    stack: tuple[Frame, ...]


@dataclass
class Farewell:
    """Left by a process when pytest has finished in it, and only if its exit is to be judged."""

    status: int
    timeout: float
    #: The tests that ran, in order, with their durations.
    tests: dict[str, float] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    isolated: list[str] = field(default_factory=list)
    #: The tests that left something behind, or registered an exit callback.
    suspects: set[str] = field(default_factory=set)
    allow: dict[str, tuple[Rule, ...]] = field(default_factory=dict)
    #: Non-daemon threads by ident; callbacks and objects by id; callbacks by file and function name.
    threads: dict[int, Clue] = field(default_factory=dict)
    callbacks: dict[object, Clue | None] = field(default_factory=dict)
    objects: dict[int, Clue] = field(default_factory=dict)
    #: The ids of objects that already have a finding, and the files that implement them.
    reported: set[int | str] = field(default_factory=set)


class Brief(NamedTuple):
    """What the watcher needs in order to replay tests and to amend the reports."""

    settings: Settings
    folder: Path
    args: list[str]
    #: `args` without those that select tests or write reports.
    options: list[str]
    junit: Path | None
    last_failed: Path | None


class Order(NamedTuple):
    """What a replay collects and runs. None is whatever its arguments say."""

    files: list[str] | None = None
    tests: list[str] | None = None


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def create(cls, parent: Folder | None = None) -> Folder:
        return cls(tempfile.mkdtemp(prefix="" if parent else "torchguard-", dir=parent.path if parent else None))

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def open_to_append(self, name: str) -> int:
        return unmocked.open(self.file(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def post(self, name: str, record: object) -> None:
        data = memoryview(pickle.dumps(record))
        fd = self.open_to_append(name)
        try:
            while data:
                data = data[unmocked.write(fd, data) :]
        finally:
            unmocked.close(fd)

    def read(self, name: str) -> list[Any]:
        """Each record that was posted whole."""
        records = []
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
            with open(self.file(name), "rb") as file:
                while True:
                    records.append(pickle.load(file))
        return records

    def last(self, name: str) -> Any:
        return next(reversed(self.read(name)), None)

    def text(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            return Path(self.file(name)).read_text(errors="replace")
        return ""

    def subfolders(self) -> list[Folder]:
        return [Folder(str(path)) for path in sorted(Path(self.path).iterdir()) if path.is_dir()]
