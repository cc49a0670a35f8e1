"""A crash, hang or error while an interpreter exits.

The watcher finds pytest's own, and `children/` those of guarded children. The tracker here needs no option. It sees
what any child writes to stderr, and the status of a multiprocessing child, which `join()` does not check.
"""

import signal
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from pytest_torchguard.kinds.exit.stderr import ChildrensStderr
from pytest_torchguard.model import ChildProcess
from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.exits import SIGNATURES, ending
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

__tracebackhide__ = True

_UNREAD_STATUS = "unread_status"


class UnreadStatus(Tracked):
    kind = "exit"

    def __init__(self, process: Any, creation: Creation) -> None:
        self._process = weakref.ref(process)
        self._child = ChildProcess(process.pid, str(process.name), None)
        self.creation = creation
        self.status = 0
        #: Whether the status was read, this process has stopped the child, or its exit has a finding.
        self.known = False

    @property
    def holdable(self) -> bool:  # type: ignore[override]
        return self._process() is not None  # a wider fixture that holds the Process may yet read its status

    def alive(self) -> bool:
        return not self.known

    def describe(self) -> Description:
        return Description(
            _UNREAD_STATUS,
            _UNREAD_STATUS,
            summary=f"a child process {ending(self.status)}, and nobody read its status",
            note_reason="the test may have meant it to",
            action="started",
            process=self._child,
        )

    def handles(self) -> Iterable[Hashable]:
        process = self._process()
        return [] if process is None else [id(process)]


class Exits(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._running: dict[int, UnreadStatus] = {}
        self._by_pid: weakref.WeakValueDictionary[int, UnreadStatus] = weakref.WeakValueDictionary()
        context.processes.process_starting.add("exit", self._starting)
        context.processes.process_ended.add("exit", self._ended)
        context.processes.signalling.add("exit", self._signalling)
        for package in MULTIPROCESSING:
            context.imports.when_loaded("exit", f"{package}.process", self._patch_exitcode)
        self._stderr = ChildrensStderr(context, self._is_known)

    def poll(self) -> Iterable[Tracked]:
        return self._stderr.poll()

    def _patch_exitcode(self, module: Any) -> None:
        patches, exitcode = self.context.patches, module.BaseProcess.exitcode

        def read(process: Any) -> object:
            status = exitcode.fget(process)
            if status:
                patches.notify("exit", self._is_known, process.pid)
            return status

        # The public way to the status. `join` and `is_alive` don't use it (cpython Lib/multiprocessing/process.py).
        patches.set(module.BaseProcess, "exitcode", property(read, doc=exitcode.__doc__))

    def _starting(self, process: Any) -> Callable[[int], None] | None:
        creation = self.context.creation()

        def started(pid: int) -> None:
            self._running[pid] = self._by_pid[pid] = UnreadStatus(process, Creation(creation.scope, creation.stack))

        is_a_worker = creation.composite and creation.composite.ref() is not process  # its pool or loader minds it
        return None if is_a_worker else started

    def _ended(self, pid: int, status: int) -> None:
        watched = self._running.pop(pid, None)
        if watched and status and status != -signal.SIGTERM:  # nothing but a request ends in SIGTERM
            watched.status = status
            self.context.add(watched)

    def _is_known(self, pid: int) -> None:
        if watched := self._by_pid.get(pid):
            watched.known = True

    def _signalling(self, pid: int, number: int) -> None:
        if watched := self._running.get(pid):
            watched.known |= is_running(self.context.system, pid)


KIND = Kind(
    "exit",
    Exits,
    uses=("thread", "process"),
    action="set up",
    check_names=lambda: (*(each.name for each in SIGNATURES), _UNREAD_STATUS),
    stable_names=True,
    in_children="tasks",
    advice={
        _UNREAD_STATUS: (
            "Assert that process.exitcode == 0 after process.join(). With --torchguard-children, a crash after "
            "the child's work is done fails the test."
        )
    },
)
