"""What pytest's process and its descendants tell each other, through two logs that they append to."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from pytest_torchguard.exit.records import ExitManifest
from pytest_torchguard.model import ChildProcess, Fault, Finding, Frame, Owner, Rules
from pytest_torchguard.system.log import Log, Mailbox
from pytest_torchguard.system.source_files import RawFrame

#: The name under which a fault switches this layer off.
CHECK = "guarding children"


class Channel(Log):
    """No descriptor stays open, because a child's code could see it."""

    def append(self, record: object) -> None:
        with contextlib.suppress(FileNotFoundError):  # a child has outlived the run
            super().append(record)


class ChildOptions(NamedTuple):
    """The same for all children of one pytest process."""

    folder: str
    root: str
    kinds_off: tuple[str, ...]
    #: 0 if exits are not to be judged.
    exit_timeout: float
    cleanup: bool
    #: The mailbox of the watcher, which ends an exit that hangs. None if the run has no watcher.
    watcher: Mailbox | None

    def to_parent(self) -> Channel:
        """From the children to pytest's process."""
        return Channel(f"{self.folder}/to_parent")

    def requests(self, read_from: int = 0) -> Channel:
        """From pytest's process to the children."""
        return Channel(f"{self.folder}/requests", read_from)

    def config(self, launch: str) -> Channel:
        """Its one record is the launch's `ChildConfig`."""
        return Channel(f"{self.folder}/config-{launch}")

    def waiting(self, pid: int) -> Log:
        """The file by which a child shows that it can be woken."""
        return Log(f"{self.folder}/waiting-{pid}")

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


# Requests


class Switch(NamedTuple):
    #: Who is running now. None if its children are not guarded.
    owner: Owner | None
    is_fixture_teardown: bool = False


class Check(NamedTuple):
    """The owner is finished. These children are to say what it has left in them."""

    owner: Owner
    pids: tuple[int, ...]
    rules: Rules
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
    #: A process that has this pid and began later is another one.
    started_by: float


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


class HandlersRan(NamedTuple):
    """It has joined its threads and run Python's exit handlers, and this is what it leaves behind."""

    pid: int
    #: Each is a pickled `Tracked`, with its creating stack.
    left: list[tuple[bytes, tuple[RawFrame, ...]]]


class SwitchedOff(NamedTuple):
    pid: int
    faults: dict[str, Fault]
