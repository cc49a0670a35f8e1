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

#: Tells a new interpreter where its mailbox is. The plugin unsets it, so that a nested pytest run does not use it.
MAILBOX_VARIABLE = "_PYTEST_TORCHGUARD_FOLDER"


class Evidence(NamedTuple):
    """Who registered a callback, started a thread or made an object, and where."""

    owner: Owner
    origin: Frame | None
    stack: tuple[Frame, ...]


@dataclass
class ExitManifest:
    """What is needed to judge a process's exit. It is posted when pytest has finished, if a guarded test ran."""

    #: The status that pytest chose.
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
    threads: dict[int, Evidence] = field(default_factory=dict)
    callbacks: dict[object, Evidence | None] = field(default_factory=dict)
    objects: dict[int, Evidence] = field(default_factory=dict)
    #: The ids of objects that already have a finding, and the files that implement them.
    reported: set[int | str] = field(default_factory=set)


class RunInfo(NamedTuple):
    """What the watcher needs in order to replay tests and to amend the reports."""

    settings: Settings
    cwd: Path
    args: list[str]
    #: `args` without those that select tests or write reports.
    options: list[str]
    junit: Path | None
    last_failed: Path | None


class ReplayRequest(NamedTuple):
    """What a replay collects and runs. None is whatever its arguments say."""

    files: list[str] | None = None
    tests: list[str] | None = None


class IgnoredError(NamedTuple):
    at_exit_callback: bool
    type: str
    message: str
    callback_id: int
    #: The traceback, outermost first: file, line, function and the id of its `self`.
    frames: tuple[tuple[str, int, str, int], ...]


@dataclass
class Outcome:
    """How a watched process ended."""

    #: Negative for a signal.
    status: int
    manifest: ExitManifest | None = None
    seconds: float = 0
    hung: bool = False
    #: Whether its exit was cut off from outside. Such an exit says nothing about the tests.
    interrupted: bool = False
    stderr: str = ""
    stacks: str = ""
    errors: list[IgnoredError] = field(default_factory=list)


class Mailbox:
    """Files outlive the process that wrote them, however it dies, and keep no descriptor open in it."""

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def create(cls, parent: Mailbox | None = None) -> Mailbox:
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
        """The records posted under this name, without a last one that was only half written."""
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

    def of_workers(self) -> list[Mailbox]:
        return [Mailbox(str(path)) for path in sorted(Path(self.path).iterdir()) if path.is_dir()]
