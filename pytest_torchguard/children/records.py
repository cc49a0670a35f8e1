"""What pytest's process and its descendants tell each other, through two files that they append to."""

from __future__ import annotations

import contextlib
import io
import json
import os
import pickle
from typing import Any, NamedTuple

from pytest_torchguard.model import ChildProcess, Fault, Finding, Frame, Owner
from pytest_torchguard.shutdown.mailbox import ExitManifest, Mailbox
from pytest_torchguard.system.unmocked import unmocked

#: The name under which a fault switches this layer off.
CHECK = "guarding children"


class Journal:
    """Any process can post to it, and each reads it at its own pace. No descriptor stays open."""

    def __init__(self, folder: str, name: str, read_from: int = 0) -> None:
        self._mailbox = Mailbox(folder)
        self._name = name
        self._read_to = read_from

    def post(self, record: object) -> None:
        with contextlib.suppress(FileNotFoundError):  # a child has outlived the run
            self._mailbox.post(self._name, record)

    def size(self) -> int:
        try:
            return unmocked.stat(self._mailbox.file(self._name)).st_size
        except FileNotFoundError:
            return 0

    def unread(self) -> list[Any]:
        start, end = self._read_to, self.size()
        if end <= start:
            return []
        fd = unmocked.open(self._mailbox.file(self._name), os.O_RDONLY)
        try:
            stream = io.BytesIO(unmocked.pread(fd, end - start, start))
        finally:
            unmocked.close(fd)
        records = []
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the last may be only half written so far
            while True:
                records.append(pickle.load(stream))
                self._read_to = start + stream.tell()
        return records


class ChildOptions(NamedTuple):
    """The same for all children of one pytest process."""

    folder: str
    root: str
    kinds_off: tuple[str, ...]
    #: 0 if exits are not to be judged.
    exit_timeout: float

    def to_parent(self) -> Journal:
        """From the children to pytest's process."""
        return Journal(self.folder, "to_parent")

    def requests(self, read_from: int = 0) -> Journal:
        """From pytest's process to the children."""
        return Journal(self.folder, "requests", read_from)

    def mailbox(self, pid: int) -> Mailbox:
        """For what one child writes while it exits."""
        return Mailbox(f"{self.folder}/{pid}")


class ChildConfig(NamedTuple):
    """What a child is given when it is launched."""

    options: ChildOptions
    #: The id of this launch, and that of the launch by pytest's own process from which it descends.
    launch: str
    top_launch: str
    #: The test or fixture that was running, and its line that led to the launch.
    owner: Owner
    origin: Frame | None
    #: Older requests are of no concern to this child.
    requests_from: int

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> ChildConfig:
        options, launch, top_launch, owner, origin, requests_from = json.loads(text)
        return cls(ChildOptions(*options), launch, top_launch, Owner(*owner), origin and Frame(*origin), requests_from)


# Requests


class Switch(NamedTuple):
    #: Who is running now. None if its children are not guarded.
    owner: Owner | None
    is_fixture_teardown: bool = False


class Check(NamedTuple):
    """The owner is finished. These children are to say what it has left in them."""

    owner: Owner
    pids: tuple[int, ...]
    grace: float
    #: If False, a child that is in the middle of a task answers when it has finished that.
    at_once: bool


# What a process posts about its children


class Launched(NamedTuple):
    config: ChildConfig
    #: None if it is not known, as for `os.system`.
    pid: int | None
    name: str
    stack: tuple[Frame, ...]
    #: Whether a Python is sure to start. A shell script, for one, may start none.
    is_python: bool
    #: Why it can't be guarded, if that is known beforehand.
    obstacle: str = ""


class Ended(NamedTuple):
    pid: int
    status: int
    #: What it wrote to stderr while it exited, if that was a file.
    stderr: str


class ShellEnded(NamedTuple):
    """`os.system` has returned."""

    launch: str
    status: int


class Piped(NamedTuple):
    """The end of the stderr that was read from a child, which may have come from that child's children."""

    pid: int
    stderr: str


class Signalled(NamedTuple):
    pid: int


class WaitTimedOut(NamedTuple):
    pid: int
    time: float


# What a child posts about itself


class Started(NamedTuple):
    pid: int
    launch: str


class Listening(NamedTuple):
    """It waits for a task, and will follow requests."""

    pid: int


class Checking(NamedTuple):
    pid: int


class Checked(NamedTuple):
    pid: int
    owner: Owner
    findings: list[Finding]


class WorkEnded(NamedTuple):
    """Its target function or its script has returned or raised. All that follows is its exit."""

    pid: int
    process: ChildProcess
    succeeded: bool
    #: Whether it is known to mean to exit with 0. A script's `sys.exit(3)` can't be seen.
    status_known: bool
    manifest: ExitManifest
    time: float
    #: Whether it will die of SIGALRM if its exit hangs.
    has_alarm: bool


class HandlersRan(NamedTuple):
    """It has joined its threads and run Python's exit handlers, and this is what it leaves behind."""

    pid: int
    findings: list[Finding]


class SwitchedOff(NamedTuple):
    pid: int
    faults: dict[str, Fault]
