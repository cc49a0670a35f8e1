"""The calls in which a long-lived child waits. Only inside them does it hear from pytest's process."""

import functools
import sys
from types import FrameType
from typing import Any

from pytest_torchguard.children.records import CHECK, ChildOptions
from pytest_torchguard.children.tasks import Tasks
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.system.waking import Wakeable
from pytest_torchguard.tracking.context import TrackerContext

#: Where a pool's worker or a server waits for a task (cpython Lib/multiprocessing/pool.py, socketserver.py).
_FOR_TASKS: dict[str, tuple[str, ...]] = {"socket": ("socket.accept",)}
#: Waits that may be a part of a task. Python resumes each after a signal handler has run (PEP 475).
_OTHERS: dict[str, tuple[str, ...]] = {
    "select": ("select",),
    "selectors": ("DefaultSelector.select", "PollSelector.select"),
    "socket": ("socket._accept", "socket.recv", "socket.recv_into"),  # the first ends before the new socket is tracked
    "threading": ("Condition.wait", "Thread.join"),
    "time": ("sleep",),
}
for _package in MULTIPROCESSING:
    _FOR_TASKS[f"{_package}.queues"] = "Queue.get", "SimpleQueue.get"
    _FOR_TASKS[f"{_package}.connection"] = "wait", "Connection.recv", "Connection.recv_bytes", "Connection.poll"
    _OTHERS[f"{_package}.connection"] = ("Connection._recv_bytes",)  # it ends before the task is unpickled
    _OTHERS[f"{_package}.synchronize"] = ("Condition.wait",)
#: Python's pools. In their workers, an initializer may wait as it likes: only the pool's own loop waits for tasks.
_POOLS = "multiprocessing.pool", "multiprocess.pool", "concurrent.futures.process"
#: When these wait, it is for an answer, such as a Manager's or a loader worker's.
_NOT_FOR_TASKS = "multiprocess", "concurrent.", "torch.multiprocessing", "torch.utils.data", "torch.distributed.elastic"


class Waits:
    def __init__(self, context: TrackerContext, options: ChildOptions, tasks: Tasks, target_module: str = "") -> None:
        """`target_module` is that of the function that multiprocessing runs in this process."""
        self._patches = patches = context.patches
        self._tasks = tasks
        self._pool = target_module if target_module in _POOLS else ""
        self._main_thread = unmocked.get_ident()
        self._wakeable = Wakeable(CHECK, patches, options.waiting(unmocked.getpid()), self._follow)
        #: Whether the main thread waits, and whether that is for a task, as opposed to in the middle of one.
        self._is_waiting = self._is_idle = False

        for module, paths in _FOR_TASKS.items():
            context.imports.when_loaded(CHECK, module, functools.partial(self._patch, paths, True))
        for module, paths in _OTHERS.items():
            context.imports.when_loaded(CHECK, module, functools.partial(self._patch, paths, False))
        # Every way of reading lines from stdin comes down to this method (cpython Modules/_io/bufferedio.c).
        if raw := getattr(getattr(sys.stdin, "buffer", None), "raw", None):
            patches.set(raw, "readinto", self._wrap(raw.readinto, True))

    def _patch(self, paths: tuple[str, ...], may_be_for_a_task: bool, module: Any) -> None:
        for cls, _, name in (path.rpartition(".") for path in paths):
            target = getattr(module, cls, None) if cls else module
            self._patches.wrap(target, name, lambda wait: self._wrap(wait, may_be_for_a_task))

    def _wrap(self, wait: Call, may_be_for_a_task: bool) -> Call:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not (self._patches.active and self._tasks.can_follow and unmocked.get_ident() == self._main_thread):
                return wait(*args, **kwargs)
            caller = sys._getframe().f_back
            try:  # these calls nest: a wait begins with the outermost, and ends with the innermost
                if not self._is_waiting:
                    self._is_waiting = True
                    self._patches.notify(CHECK, self._begins, caller, may_be_for_a_task)
                return wait(*args, **kwargs)
            finally:
                if self._is_waiting:
                    self._is_waiting = self._is_idle = False
                    self._wakeable.off()  # also after a fault
                    self._patches.notify(CHECK, self._follow, caller)

        return wrapper

    def _begins(self, caller: FrameType | None, may_be_for_a_task: bool) -> None:
        module = str(caller and caller.f_globals.get("__name__"))
        if may_be_for_a_task and (module == self._pool if self._pool else not module.startswith(_NOT_FOR_TASKS)):
            self._is_idle = True
            self._tasks.listen()
        if self._tasks.is_listening:
            self._wakeable.on()  # before the requests are read, so that none falls in between
            self._follow(caller)

    def _follow(self, frame: FrameType | None) -> None:
        if self._tasks.is_listening and self._tasks.can_follow:
            self._tasks.follow_requests(frame, self._is_idle)
