"""What a process records for the verdict on its exit.

It posts an `ExitManifest` as `manifest` in its mailbox. The files `stderr`, `errors` and `stacks` there hold text that
is written while it ends. If it hangs, its watcher marks it `hung`, and posts which of its `children` are
`still running`.
"""

from __future__ import annotations

import ast
import functools
import signal
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchguard.masking import add_secrets, later_secrets
from pytest_torchguard.model import Frame, Owner, ProcessEnd, Run, TestRecord
from pytest_torchguard.policy.rules import Rule
from pytest_torchguard.system.log import Mailbox

#: The signal that asks for all stacks. Programs rarely use the last real-time signals, which macOS lacks, or SIGINFO.
#: Windows has none.
DUMP_SIGNAL: int | None = signal.SIGRTMAX - 1 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGINFO", None)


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
    #: The files of the tests that this process was to run. xdist's controller has none.
    files: list[str] = field(default_factory=list)
    isolated: list[str] = field(default_factory=list)
    #: The tests that left something behind, or registered an exit callback.
    suspects: set[str] = field(default_factory=set)
    allow: dict[str, tuple[Rule, ...]] = field(default_factory=dict)
    #: Non-daemon threads by ident; callbacks and objects by id; callbacks by file and function name.
    threads: dict[int, Evidence] = field(default_factory=dict)
    callbacks: dict[object, Evidence | None] = field(default_factory=dict)
    objects: dict[int, Evidence] = field(default_factory=dict)
    #: The children that multiprocessing will wait for, by pid.
    children: dict[int, Evidence] = field(default_factory=dict)
    #: The ids of objects that already have a finding, and the files that implement them.
    reported: set[int | str] = field(default_factory=set)
    #: What to mask in its output.
    secrets: list[str] = field(default_factory=later_secrets)


class FinishedRun(NamedTuple):
    """Posted when the session has finished."""

    run: Run
    #: Why some process has no watcher. Empty if all have.
    unwatched: str


class IgnoredError(NamedTuple):
    at_exit_callback: bool
    type: str
    message: str
    callback_id: int
    #: The traceback, outermost first: file, line, function and the id of its `self`.
    frames: tuple[tuple[str, int, str, int], ...]


@dataclass
class Outcome:
    """How a process ended, with all that it recorded meanwhile."""

    end: ProcessEnd
    mailbox: Mailbox
    manifest: ExitManifest | None
    #: What it wrote there while it exited. None if that could not be recorded.
    stderr: str | None
    errors: list[IgnoredError]

    def __post_init__(self) -> None:
        add_secrets(self.manifest.secrets if self.manifest else ())

    @classmethod
    def read(cls, end: ProcessEnd, mailbox: Mailbox) -> Outcome:
        stderr = mailbox.text("stderr") if mailbox.has("stderr") and mailbox.has_room_in("stderr") else None
        return cls(end, mailbox, mailbox.last("manifest"), stderr, ignored_errors(mailbox))

    @functools.cached_property
    def tests(self) -> dict[str, TestRecord]:
        """Those that this process ran, in order. Only a bad exit needs them, so they are read late."""
        return self.mailbox.tests() if self.manifest and self.manifest.files else {}


def when_it_ended(mailbox: Mailbox) -> str:
    """For a process that did not get as far as its exit."""
    if running := mailbox.running_tests():
        return f"while {', '.join(running)} {'were' if len(running) > 1 else 'was'} running"
    return "before interpreter exit, while no test was running"


def ignored_errors(mailbox: Mailbox) -> list[IgnoredError]:
    return [IgnoredError(*ast.literal_eval(line)) for line in mailbox.text("errors").split("\n")[:-1]]
