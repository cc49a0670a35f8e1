"""Whose is an orphan? Its parent has ended, and when it began proves nothing: a fixture's server runs meanwhile too.

An orphan descends from a process that was running at the last poll, or has started since. It is an owner's only if all
of those that are left after the evidence are that owner's.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from typing import NamedTuple

from pytest_torchguard.kinds.process.live import LiveProcess, MaybeAnothers
from pytest_torchguard.system.backend import ProcessInfo, is_running
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.singletons import is_singleton
from pytest_torchguard.tracking.tracked import UNOWNED, Creation, Tracked

#: A container's first process. It adopts the orphans of all others, such as those of `docker exec`.
INIT = 1
#: pytest sets it for each phase of each test, and programs inherit it.
_CURRENT_TEST = "PYTEST_CURRENT_TEST"
_MOST_RECENT = 256


class Start(NamedTuple):
    time: float
    creation: Creation
    current_test: str | None = None


_OUTSIDE = Start(0, Creation(UNOWNED))


class Orphans:
    def __init__(self, context: TrackerContext, children: set[int]) -> None:
        self._context = context
        self._system = system = context.system
        self._reaper = reaper = context.options.reaper
        #: The orphans that have been seen. The reaper's children also include this process, and a fork of its own.
        self._seen = set(system.orphans(reaper))
        ours = system.command(reaper) if reaper else ""
        older = {pid for pid in self._seen if pid != unmocked.getpid() and system.command(pid) != ours}
        #: The processes that may yet leave an orphan.
        self.running = dict.fromkeys([*children, *older, *([INIT] if reaper == INIT else [])], _OUTSIDE)
        #: The starts since the last poll. That of `os.system` has no pid.
        self.recent: collections.deque[Start] = collections.deque(maxlen=_MOST_RECENT)

    def note_start(self, time: float, creation: Creation) -> Start:
        start = Start(time, creation, os.environ.get(_CURRENT_TEST))
        if creation.scope is not UNOWNED:
            self.recent.append(start)
        return start

    def poll(self, children: set[int]) -> list[Tracked]:
        # First, so that whatever these have left is in the listing below.
        ended = [pid for pid, start in list(self.running.items()) if not self._still_runs(pid, start, children)]
        recent = [self.recent.popleft() for _ in range(len(self.recent))]
        found: list[Tracked] = []
        for pid, info in self._new():
            possible = self._possible_ancestors(pid, info, recent)
            if len({start.creation.scope.owner for start in possible}) == 1:
                self.running[pid] = start = possible[-1]
                cls = LiveProcess
            else:
                self.running[pid] = _OUTSIDE
                own = (each for each in reversed(possible) if each.creation.scope is self._context.current)
                start, cls = next(own, _OUTSIDE), MaybeAnothers
            creation = Creation(start.creation.scope, start.creation.stack)
            found.append(cls(self._context, pid, info.started, creation, is_orphan=True))
        for pid in ended:
            self.running.pop(pid, None)
        return found

    def _still_runs(self, pid: int, start: Start, children: set[int]) -> bool:
        """A fixture's children are many, and will be waited for. Any other may stay a zombie for good."""
        return (pid in children and start.creation.scope.open) or is_running(self._system, pid)

    def _new(self) -> Iterator[tuple[int, ProcessInfo]]:
        while True:
            known, self._seen = self._seen, set(self._system.orphans(self._reaper))
            infos = {pid: self._system.process(pid) for pid in self._seen - known}
            live = {pid: info for pid, info in infos.items() if info and not info.zombie}
            yield from ((pid, info) for pid, info in live.items() if not self._is_singleton(pid, orphan=True))
            if len(live) == len(infos):  # else one has ended just now, and may have left another
                return

    def _is_singleton(self, pid: int, *, orphan: bool = False) -> bool:
        return is_singleton(self._system.command(pid), orphan=orphan)

    def _possible_ancestors(self, pid: int, info: ProcessInfo, recent: list[Start]) -> list[Start]:
        """The oldest first."""
        # On Windows an orphan goes on naming its parent. Elsewhere it keeps the session that an ancestor has begun.
        for named in {info.parent, info.session} - {self._reaper}:
            if (start := self.running.get(named)) and start.time <= info.started:
                return [start]
        running = list(self.running.items())
        starts = [start for each, start in running if start.creation.scope.open or not self._is_singleton(each)]
        possible = sorted((start for start in (*starts, *recent) if start.time <= info.started), key=lambda s: s.time)
        current_test = self._system.variable(pid, _CURRENT_TEST)
        return [start for start in possible if current_test and start.current_test == current_test] or possible
