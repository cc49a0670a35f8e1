"""What a watched process and its watcher tell each other, through files in a private folder.

The names that records are posted under, in the order of a run:

    request              for a replay, before it starts: a `ReplayRequest`
    info                 a `RunInfo`
    root, stall          the project's folder, once stacks are wanted; the seconds after which a test has stalled
    tests                the fields of a `TestRecord`, when a test starts and when it has finished
    findings, faults     what has been found or switched off so far
    own stacks, timeout  a test that has stalled, with this process's stacks; that pytest-timeout is about to fire
    run                  a `FinishedRun`
    summarized           that pytest has printed its summary
    unconfigured         that pytest has run its last hook
    manifest             an `ExitManifest`
    outcome              for an xdist worker, by its watcher: an `Outcome`

The files `stacks at sigterm`, `stderr`, `errors` and `stacks` hold text that is written while the process ends.
"""

from __future__ import annotations

import ast
import contextlib
import os
import pickle
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_torchguard.model import Frame, JUnitFile, Owner, Run, TestRecord, ending
from pytest_torchguard.policy.rules import Rule
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.policy.staleness import RunCoverage
from pytest_torchguard.system.unmocked import exists, unmocked

#: Tells a new interpreter where its mailbox is. The plugin unsets it, so that a nested pytest run does not use it.
MAILBOX_VARIABLE = "_PYTEST_TORCHGUARD_FOLDER"


class Evidence(NamedTuple):
    """Who registered a callback, started a thread or made an object, and where."""

    owner: Owner
    origin: Frame | None
    stack: tuple[Frame, ...]


def without_group(nodeid: str) -> str:
    """Under --dist=loadgroup, xdist appends "@group" to a node id. A replay runs without xdist."""
    return re.sub(r"@[^\]/:]*$", "", nodeid) if "::" in nodeid else nodeid


def error_line(text: str) -> str:
    """The line of pytest's output that best serves as a reason."""
    lines = re.findall(r"^(?:E {2,}|ERROR: )(.+)", text, re.MULTILINE) or text.strip().splitlines() or [""]
    return lines[-1].strip()[:200]


@dataclass
class ExitManifest:
    """What is needed to judge a process's exit. It is posted when pytest has finished, if a guarded test ran."""

    #: The status that pytest chose.
    status: int
    timeout: float
    #: The tests that this process ran, in order.
    tests: dict[str, TestRecord] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    #: In a replay, the files that could not be collected, each with the reason.
    uncollected: dict[str, str] = field(default_factory=dict)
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
    #: What follows the interpreter in the command that starts pytest as it was started, such as `-m pytest`.
    launcher: list[str]
    args: list[str]
    #: `args` without those that select tests or write reports.
    options: list[str]
    ini_file: Path | None
    junit: JUnitFile | None
    last_failed: Path | None


class FinishedRun(NamedTuple):
    """Posted when the session has finished."""

    run: Run
    coverage: RunCoverage | None
    #: Why some process has no watcher. Empty if all have.
    unwatched: str


class ReplayRequest(NamedTuple):
    tests: list[str]
    #: The files to collect. None is whatever the replay's arguments say.
    files: list[str] | None = None
    #: The status for pytest to choose, whatever these tests do. Without it, a wrong status could pass for the right.
    status: int | None = None
    exit_timeout: float | None = None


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
    #: Whether a signal from outside cut its exit off. Such an exit says nothing about the tests.
    interrupted: bool = False
    #: Whether it was a replay, and was killed for running past its limit.
    out_of_time: bool = False
    #: Whether its stderr and ignored errors were recorded while it exited.
    recorded: bool = False
    stderr: str = ""
    stacks: str = ""
    errors: list[IgnoredError] = field(default_factory=list)

    @property
    def ending(self) -> str:
        return ending(self.status)


class Mailbox:
    """A folder of files that records are appended to. They outlive the process that wrote them, however it dies."""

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

    def has(self, name: str) -> bool:
        return exists(self.file(name))

    def tests(self) -> dict[str, TestRecord]:
        """The latest record of each test, in the order in which the tests started."""
        latest = {fields[0]: fields for fields in self.read("tests")}
        return {nodeid: TestRecord(*fields) for nodeid, fields in latest.items()}

    def running_tests(self) -> list[str]:
        return [test.nodeid for test in self.tests().values() if test.outcome == "running"]

    def last(self, name: str) -> Any:
        return next(reversed(self.read(name)), None)

    def text(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            return Path(self.file(name)).read_text(errors="replace")
        return ""

    def ignored_errors(self) -> list[IgnoredError]:
        return [IgnoredError(*ast.literal_eval(line)) for line in self.text("errors").splitlines()]

    def of_workers(self) -> list[Mailbox]:
        return [Mailbox(str(path)) for path in sorted(Path(self.path).iterdir()) if path.is_dir()]
