"""Child processes, zombies and orphans."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_torchguard.kinds.fd.native import NativeCalls
from pytest_torchguard.kinds.process.composites import COMPOSITES
from pytest_torchguard.kinds.process.cycles import Cycles
from pytest_torchguard.kinds.process.live import LiveProcess, MaybeAnothers
from pytest_torchguard.kinds.process.orphans import INIT, Orphans, Start
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.singletons import is_singleton
from pytest_torchguard.tracking.tracked import Creation, Tracked

__tracebackhide__ = True


class Processes(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        #: Those that no poll has seen yet, and all that someone still remembers.
        self._started: dict[int, LiveProcess] = {}
        self._by_pid: weakref.WeakValueDictionary[int, LiveProcess] = weakref.WeakValueDictionary()
        self._children = set(context.system.children())
        self._elsewhere: set[int] = set()  # children of other threads, which may yet pass to the main one
        self._orphans = Orphans(context, self._children)
        self._cycles = Cycles(context)
        context.processes.forking.add("process", self._forking)
        context.processes.spawned.add("process", self._spawned)
        context.processes.signalling.add("process", self._signalling)
        # An executor starts its workers for its first task, and a Manager's proxy connects for its first call.
        context.ages.watch("process", "concurrent.futures.process", "ProcessPoolExecutor")
        for package in MULTIPROCESSING:
            context.ages.watch("process", f"{package}.managers", "BaseManager")

    def _spawned(self, pid: int, popen: Any) -> None:
        if popen is not None:
            self.context.system.note_child(popen)
        if info := self.context.system.process(pid):
            self._started_as(self._orphans.note_start(info.started, self.context.creation()), pid)

    def _forking(self) -> Callable[[int], None]:
        # Read the stack before the fork: afterwards, each object that we touch costs the copy of a page.
        creation = self.context.creation()
        # Loaders fork often, and the clock is far cheaper than asking for the child's start time.
        return functools.partial(self._started_as, self._orphans.note_start(self.context.system.now()[0], creation))

    def _started_as(self, start: Start, pid: int) -> None:
        context = self.context
        self._started[pid] = self._by_pid[pid] = LiveProcess(context, pid, context.system.now()[1], start.creation)
        self._orphans.running[pid] = start
        self._cycles.watch(pid, start.creation)
        context.processes.tracked.tell(pid, start.creation)
        if unmocked.get_ident() != context.test_thread:
            self._elsewhere.add(pid)

    def _signalling(self, pid: int, number: int) -> None:
        if process := self._by_pid.get(pid):
            process.signalled_at = self.context.creation().stack

    def level(self) -> int:
        return sum(1 + len(self.context.system.children_of(pid)) for pid in self._children | self._elsewhere)

    def poll(self) -> Iterable[Tracked]:
        children = self.context.system.children()
        if not (children or self._children or self._started or self._orphans.running or self._orphans.recent):
            return ()
        started, self._started = self._started, {}
        unrecorded = set(children).difference(self._children, started, self._elsewhere)
        self._children = set(children)
        self._elsewhere = {pid for pid in self._elsewhere - self._children if self.context.system.process(pid)}
        self._cycles.forget_finished()
        return [*started.values(), *self._native(unrecorded), *self._orphans.poll(self._children)]

    def _native(self, pids: set[int]) -> Iterator[Tracked]:
        context = self.context
        for pid in pids:
            if is_singleton(context.system.command(pid)):
                context.shared(NativeCalls).singleton_started = True
            elif info := context.system.process(pid):
                creation = Creation(context.current)
                self._orphans.running[pid] = Start(info.started, creation)
                cls = MaybeAnothers if unmocked.getpid() == INIT else LiveProcess
                yield cls(context, pid, info.started, creation)


KIND = Kind(
    "process",
    Processes,
    uses=("thread",),
    action="started",
    timeline_title="Processes",
    kept_on_self="fail",
    worse_subjects={"zombie": "process"},
    in_children="tasks",  # what a child leaves at its exit is seen as an orphan
    advice={
        "process": "Stop it and wait for it: process.terminate(), then process.wait().",
        "zombie": "Wait for it: process.wait(), or os.waitpid(pid, 0).",
        "orphan": (
            "It outlived the process that started it. Stop it with os.kill(pid, SIGTERM), or start its "
            "parent with start_new_session=True and stop them all with os.killpg()."
        ),
    },
    composites=COMPOSITES,
)
