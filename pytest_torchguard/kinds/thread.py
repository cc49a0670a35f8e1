"""Python threads. Those of native code are not tracked, since nothing tells them from a thread pool's."""

import _thread
import re
import threading
import weakref
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Any

from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.globs import name_glob
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import CompositeType, Creation, Description, PartType, Tracked

__tracebackhide__ = True

_NOT_SAFE = "a thread can't be stopped safely from outside"


class LiveThread(Tracked):
    kind = "thread"
    part_type = PartType.THREAD

    def __init__(self, thread: threading.Thread, creation: Creation) -> None:
        self._thread = weakref.ref(thread)
        self.creation = creation
        #: True until its `start()` returns. A check may fall into that time, if another thread is the caller.
        self.is_starting = True

    def alive(self) -> bool:
        thread = self._thread()
        return thread is not None and (self.is_starting or threading.Thread.is_alive(thread))

    def describe(self) -> Description:
        thread = self._thread()
        name = thread.name if thread is not None else ""
        subject = "timer" if isinstance(thread, threading.Timer) else "thread"
        label = repr(name)
        if re.fullmatch(r"Thread-\d+", name) and type(thread) is not threading.Thread:
            label = f"{type(thread).__name__} {label}"  # a default name says nothing
        is_saving = any(function == "async_save" for _, _, function in self.creation.stack)
        fix = (
            "Wait for the save: keep the future that async_save() returns, and call future.result()."
            if is_saving
            else ""
        )
        return Description(name, subject, "thread", "still running", label, name_glob=name_glob(name), fix=fix)

    def handles(self) -> Iterable[Hashable]:
        thread = self._thread()
        return [] if thread is None else [id(thread)]

    def release(self) -> str:
        raise NotReleased(_NOT_SAFE)


class BareThread(Tracked):
    """One from `_thread.start_new_thread`. It has no object, so it is known by the call of its function."""

    kind = "thread"
    part_type = PartType.THREAD

    def __init__(self, function: object, creation: Creation) -> None:
        self._name = function.__name__ if type(function) is FunctionType else "_thread"
        self.creation = creation
        self.has_ended = False

    def alive(self) -> bool:
        return not self.has_ended

    def describe(self) -> Description:
        fix = "Tell it to stop, and wait for that. A threading.Thread can be joined."
        return Description(self._name, "thread", "thread", "still running", repr(self._name), fix=fix)

    def may_end(self, threads_at_work: bool) -> bool:
        return True

    def release(self) -> str:
        raise NotReleased(_NOT_SAFE)


class Threads(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        # Timers and executors start their threads by this too (cpython Lib/threading.py, concurrent/futures/thread.py).
        context.patches.wrap(threading.Thread, "start", self._wrap_start)
        # `threading` has its own reference to this, from its import.
        context.patches.wrap(_thread, "start_new_thread", self._wrap_bare_start)
        # An executor starts its threads for its first tasks, and a queue its feeder for the first item.
        context.ages.watch("thread", "concurrent.futures.thread", "ThreadPoolExecutor")
        for package in MULTIPROCESSING:
            context.ages.watch("thread", f"{package}.queues", "Queue")

    def _wrap_start(self, start: Call) -> Call:
        def wrapper(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
            # Not after the start, because the new thread may create something at once.
            live = self.context.patches.notify("thread", self._starting, thread)
            try:
                return start(thread, *args, **kwargs)
            finally:
                if live:
                    live.is_starting = False
                    live.creation.scope.thread_idents.add(thread.ident)

        return wrapper

    def _wrap_bare_start(self, start: Call) -> Call:
        def wrapper(*args: Any) -> Any:
            bare = self.context.patches.notify("thread", self._bare, *args[:1]) if args and callable(args[0]) else None
            if bare is None:
                return start(*args)

            def run(*its_args: Any, **kwargs: Any) -> None:
                try:
                    args[0](*its_args, **kwargs)
                finally:
                    bare.has_ended = True

            ident = start(run, *args[1:])
            self.context.add(bare)
            return ident

        return wrapper

    def _bare(self, function: object) -> BareThread | None:
        return BareThread(function, self.context.creation()) if self.context.current.guarded else None

    def _starting(self, thread: threading.Thread) -> LiveThread | None:
        if thread in self.context.thread_creations:
            return None
        creation = self.context.thread_creations[thread] = self.context.creation()
        self.context.add(live := LiveThread(thread, creation))
        return live

    def level(self) -> int:
        return len(unmocked.threads())


KIND = Kind(
    "thread",
    Threads,
    action="started",
    timeline_title="Threads",
    advice={
        "thread": "Tell it to stop, then call thread.join(). If an object started it, close that object.",
        "timer": "Call timer.cancel().",
    },
    composites=(
        CompositeType(
            "executor",
            "ThreadPoolExecutor",
            "Use `with ... as executor:`, or call executor.shutdown().",
            ("concurrent.futures.thread:submit",),
            thread_noun="ThreadPoolExecutor thread",
            running=lambda executor: executor.get("_shutdown") is False,
            reusable=True,
        ),
        CompositeType(
            "queue",
            "multiprocessing Queue",
            "Call queue.close() and queue.join_thread(), and drop the queue.",
            ("multiprocess*.queues:__init__", "multiprocess*.queues:_start_thread"),
            thread_noun="Queue feeder thread",
            running=lambda queue: queue.get("_closed") is False,
        ),
        CompositeType(
            "summary_writer",
            "TensorBoard writer",
            "Call writer.close(), or use `with SummaryWriter(...) as writer:`.",
            ("*.event_file_writer:__init__",),
            thread_noun="TensorBoard writer thread",
            outlives_its_object=True,
        ),
    ),
)
