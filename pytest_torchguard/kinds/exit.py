"""A crash, hang or error while an interpreter exits.

The watcher in `shutdown/` finds pytest's own, and `children/` those of guarded children. The tracker here sees only the
status of a multiprocessing child, which `join()` does not check.
"""

import os
import signal
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from pytest_torchguard.model import ChildProcess, ending
from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

__tracebackhide__ = True

UNREAD_STATUS = "unread_status"


class UnreadStatus(Tracked):
    kind = "exit"

    def __init__(self, process: Any, creation: Creation) -> None:
        self._process = weakref.ref(process)
        self._child = ChildProcess(process.pid, str(process.name), None)
        self.creation = creation
        self.status = 0
        #: Whether the status was read, or this process has stopped the child and so knows how it ended.
        self.known = False

    @property
    def holdable(self) -> bool:  # type: ignore[override]
        return self._process() is not None  # a wider fixture that holds the Process may yet read its status

    def alive(self) -> bool:
        return not self.known

    def describe(self) -> Description:
        return Description(
            UNREAD_STATUS,
            UNREAD_STATUS,
            summary=f"a child process {ending(self.status)}, and nobody read its status",
            note_reason="the test may have meant it to",
            action="started",
            process=self._child,
        )

    def handles(self) -> Iterable[Hashable]:
        process = self._process()
        return [] if process is None else [id(process)]


class Statuses(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._running: dict[int, UnreadStatus] = {}
        self._by_pid: weakref.WeakValueDictionary[int, UnreadStatus] = weakref.WeakValueDictionary()
        self._ended_badly: list[Tracked] = []
        for package in MULTIPROCESSING:
            context.imports.when_loaded("exit", f"{package}.process", self._patch_process)
            for start_method in "fork", "forkserver":  # spawn inherits from the first
                context.imports.when_loaded("exit", f"{package}.popen_{start_method}", self._patch_popen)
        for name in "kill", "killpg":
            # Afterwards we could not tell whether the child had died by itself.
            context.patches.before("exit", os, name, self._signalling)

    def _patch_process(self, module: Any) -> None:
        patches, exitcode = self.context.patches, module.BaseProcess.exitcode

        def read(process: Any) -> object:
            status = exitcode.fget(process)
            if status:
                patches.notify("exit", self._was_read, process)
            return status

        patches.after("exit", module.BaseProcess, "start", self._started)
        patches.set(module.BaseProcess, "exitcode", property(read, doc=exitcode.__doc__))

    def _patch_popen(self, module: Any) -> None:
        self.context.patches.after("exit", module.Popen, "poll", self._polled)

    def _started(self, result: None, process: Any) -> None:
        creation = self.context.creation()
        is_a_worker = creation.composite and creation.composite.ref() is not process  # its pool or loader minds it
        if type(process.pid) is int and not is_a_worker:
            watched = UnreadStatus(process, Creation(creation.scope, creation.stack))
            self._running[process.pid] = self._by_pid[process.pid] = watched

    def _polled(self, status: int | None, popen: Any, *args: object) -> None:
        watched = None if status is None else self._running.pop(popen.pid, None)
        if watched and status and status != -signal.SIGTERM:  # nothing but a request ends in SIGTERM
            watched.status = status
            self._ended_badly.append(watched)

    def _was_read(self, process: Any) -> None:
        if watched := self._by_pid.get(process.pid):
            watched.known = True

    def _signalling(self, pid: object = None, number: object = None, *args: object, **kwargs: object) -> None:
        if number and isinstance(pid, int) and (watched := self._running.get(abs(pid))):
            watched.known |= is_running(self.context.system, abs(pid))

    def poll(self) -> Iterable[Tracked]:
        ended, self._ended_badly = self._ended_badly, []
        return ended


KIND = Kind(
    "exit",
    Statuses,
    uses=("thread",),
    action="set up",
    stable_names=True,
    advice={
        UNREAD_STATUS: (
            "Assert that process.exitcode == 0 after process.join(). With --torchguard-children, a crash after "
            "the child's work is done fails the test."
        )
    },
)
