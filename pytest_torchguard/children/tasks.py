"""Inside a long-lived child, such as a pool's worker: following which test is running, and checking it when asked.

A child is starting until it first waits for a task. From then on pytest's process sends it a signal with each request.
A handler in the main thread follows the requests. A thread of our own would see other thread-local settings, and would
make the child's own forks unsafe.
"""

import inspect
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_torchguard.blame.check import check
from pytest_torchguard.blame.options import CheckOptions, RunnerReferences
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.children.records import CHECK, Check, Checked, Checking, ChildConfig, Listening, Switch
from pytest_torchguard.heap.roots import frames_from, locals_of
from pytest_torchguard.model import Finding, Owner
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.tracked import OwnerScope

#: Python's pools. In their workers, an initializer may wait as it likes: only the pool's own loop waits for tasks.
_POOLS = ("multiprocessing.pool", "multiprocess.pool", "concurrent.futures.process")
#: When these wait, it is for an answer, such as a Manager's or a loader worker's.
_NOT_FOR_TASKS = (
    "multiprocess",
    "concurrent.",
    "torch.multiprocessing",
    "torch.utils.data",
    "torch.distributed.elastic",
)


def request_signal() -> int:
    """Programs hardly use it, and a process that has no handler ignores it."""
    return signal.SIGURG


class _LoopVariables(RunnerReferences):
    """The locals of the functions that wait for the next task. They hold the last task and its result until then."""

    def __init__(self, frame: FrameType | None) -> None:
        self._frame = frame

    def permanent(self) -> list[object]:
        # Only functions: a module's locals are its globals.
        functions = [frame for frame in frames_from(self._frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED]
        return [value for frame in functions for value in locals_of(frame).values()]


class Tasks:
    def __init__(
        self, scopes: Scopes, config: ChildConfig, start_up: OwnerScope, stamp: Callable[[Finding], Finding]
    ) -> None:
        """`start_up` is the scope that is running. `stamp` adds this process to a finding."""
        self._scopes = scopes
        self._patches = scopes.context.patches
        self._stamp = stamp
        self._pid = unmocked.getpid()
        self._main_thread = unmocked.get_ident()
        self._to_parent = config.options.to_parent()
        self._requests = config.options.requests(config.requests_from)
        #: What it makes for each owner once it has started.
        self.by_owner: dict[Owner, OwnerScope] = {}
        self._starter = config.owner
        self._running: OwnerScope | None = start_up
        self._pool = ""
        self._listening = self._following = self._signalled = self._stopped = False
        #: How many waits for a task the main thread is in.
        self._waits = 0
        self._pending: list[Check] = []

    def watch_for_waits(self, target_module: str = "") -> None:
        """`target_module` is that of the function that multiprocessing runs in this process."""
        self._pool = target_module if target_module in _POOLS else ""
        wrap, when_loaded = self._patches.wrap, self._scopes.context.imports.when_loaded

        # A pool's worker waits in one of these (cpython Lib/multiprocessing/pool.py, concurrent/futures/process.py).
        def patch_queues(queues: Any) -> None:
            wrap(queues.Queue, "get", self._wrap_wait)
            wrap(queues.SimpleQueue, "get", self._wrap_wait)

        def patch_connection(connection: Any) -> None:
            wrap(connection, "wait", self._wrap_wait)
            for name in "recv", "recv_bytes", "poll":
                wrap(connection.Connection, name, self._wrap_wait)

        for package in MULTIPROCESSING:
            when_loaded(CHECK, f"{package}.queues", patch_queues)
            when_loaded(CHECK, f"{package}.connection", patch_connection)
        # A server waits here, as in `get_request` (cpython Lib/socketserver.py).
        wrap(socket.socket, "accept", self._wrap_wait)
        # Every way of reading stdin comes down to this method (cpython Modules/_io/bufferedio.c).
        if raw := getattr(getattr(sys.stdin, "buffer", None), "raw", None):
            self._patches.set(raw, "readinto", self._wrap_wait(raw.readinto))

    def stop(self) -> None:
        self._stopped = True

    def _wrap_wait(self, wait: Call) -> Call:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not self._patches.notify(CHECK, self._is_for_a_task, sys._getframe().f_back):
                return wait(*args, **kwargs)
            self._waits += 1
            try:
                self._patches.notify(CHECK, self._wait_begins)
                return wait(*args, **kwargs)
            finally:
                self._waits -= 1

        return wrapper

    def _is_for_a_task(self, caller: FrameType | None) -> bool:
        if self._stopped or caller is None or unmocked.get_ident() != self._main_thread:
            return False
        module = str(caller.f_globals.get("__name__"))
        return module == self._pool if self._pool else not module.startswith(_NOT_FOR_TASKS)

    def _wait_begins(self) -> None:
        if not self._listening:
            handler = signal.getsignal(request_signal())
            if handler is not signal.SIG_DFL and not isinstance(getattr(handler, "__self__", None), Tasks):
                raise RuntimeError("the child has its own handler for SIGURG")
            signal.signal(request_signal(), self._on_signal)
            self._listening = True
            self._switch_to(self._starter)
            # Before the requests are read, so that none falls in between.
            self._to_parent.append(Listening(self._pid, self._scopes.context.system.now()[1]))
            self._follow_requests(sys._getframe().f_back)
        elif self._pending:
            self._follow_requests(sys._getframe().f_back)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._stopped:
            self._patches.notify(CHECK, self._follow_requests, frame)

    def _follow_requests(self, frame: FrameType | None) -> None:
        self._signalled = True
        while self._signalled and not self._following:  # a signal can interrupt this very loop
            self._following, self._signalled = True, False
            try:
                for request in self._requests.unread():
                    if isinstance(request, Switch):
                        self._switch_to(request.owner)
                    elif self._pid in request.pids:
                        self._pending = [request]
                    elif not request.at_once:
                        self._close(request.owner)
                if self._pending:
                    self._check(self._pending[0], frame)
            finally:
                self._following = False

    def _switch_to(self, owner: Owner | None) -> None:
        if self._running:
            self._scopes.leave(self._running)
        self._running = owner and self.by_owner.setdefault(owner, OwnerScope(owner, guarded=True))
        if self._running:
            self._scopes.enter(self._running)

    def _check(self, request: Check, frame: FrameType | None) -> None:
        self._scopes.poll()
        scope, findings = self.by_owner.get(request.owner), []
        if scope and self._scopes.context.alive(scope.tracked):
            if not (self._waits or request.at_once):
                return  # it may be cleaning up after the task whose result it has sent
            self._to_parent.append(Checking(self._pid))
            options = CheckOptions(request.rules, request.grace, _LoopVariables(frame))
            findings = [each.finding for each in check(self._scopes, scope, options)]
        self._pending = []
        self._close(request.owner)
        self._to_parent.append(Checked(self._pid, request.owner, list(map(self._stamp, findings))))

    def _close(self, owner: Owner) -> None:
        if scope := self.by_owner.pop(owner, None):
            self._scopes.close(scope)
