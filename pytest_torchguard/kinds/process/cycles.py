"""Workers that only a garbage collection stops, because their loader or pool is in a reference cycle.

Python's automatic collection and a check's own give the same finding, since chance decides which of them comes first.
"""

from __future__ import annotations

import collections
import gc
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

from pytest_torchguard.model import counted
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Composite, Creation, Description, PartType, Tracked, next_moment

__tracebackhide__ = True

#: There, an object that one thread drops waits for the thread that owns it, or for a collection (cpython Python/brc.c).
_FREE_THREADED = "free-threading" in sys.version


@dataclass(eq=False)
class _Workers:
    composite: Composite
    creation: Creation
    #: Calls back when their object dies, but only while someone keeps it.
    watch: weakref.ref[Any]
    command: str
    began: int = field(default_factory=next_moment)
    #: The pids of those that outlived their object.
    ran_on: set[int] = field(default_factory=set)


class Collected(Tracked):
    holdable = False

    def __init__(self, workers: _Workers, context: TrackerContext, *, by_user: bool) -> None:
        self._workers = workers
        self._context = context
        #: Whether the user's own `gc.collect()` has stopped them, or would have done.
        self.by_user = by_user
        self.kind = workers.composite.type.kind or "process"
        self.creation = Creation(workers.creation.scope, workers.creation.stack, workers.composite)
        self._may_be_no_cycle = _FREE_THREADED and any(
            item.part_type is PartType.THREAD and item.creation.composite is not workers.composite
            for item in list(workers.creation.scope.tracked)
        )

    def alive(self) -> bool:
        workers = self._workers
        # After an error the cycle is its traceback's, and not the test's fault.
        return bool(workers.ran_on) and not workers.composite.reported and self._context.last_error < workers.began

    def describe(self) -> Description:
        workers, whole = self._workers, self._workers.composite.type
        note_reason = "it was in a reference cycle, and your own gc.collect() stops it" if self.by_user else ""
        if self._may_be_no_cycle:
            note_reason = "without the GIL, that also happens to an object that another thread drops"
        return Description(
            workers.command,
            whole.subject,
            summary=f"{counted(len(workers.ran_on), whole.process_noun)} ran on until a garbage collection",
            warn_reason=f"the {whole.title} was in a reference cycle, and has gone by now",
            note_reason=note_reason,
            fix=whole.fix if self._may_be_no_cycle else f"Break the cycle, or let go of it by hand. {whole.fix}",
        )

    def after_exit(self) -> None:
        return None


class Cycles:
    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        #: By pid, until each is waited for.
        self._watched: dict[int, _Workers] = {}
        self._found: weakref.WeakSet[Collected] = weakref.WeakSet()
        self._users_calls = 0
        # The collector calls `callback(phase, info)`, and this one moves the phase to the end. It must not be Python
        # code: a signal that came during a collection would raise in it, and Ctrl-C or a timeout would be ignored.
        self._phases = collections.OrderedDict.fromkeys(("start", "stop"))
        self._callback: Any = self._phases.move_to_end
        # Nothing else tells a call of it from an automatic collection (cpython Modules/gcmodule.c). So one that
        # was bound earlier, as by `from gc import collect` in a conftest, is taken for an automatic one.
        context.patches.wrap(gc, "collect", self._wrap_collect)
        context.processes.process_ended.add("process", self._ended)
        context.cleanups.callback(self._stop_listening)

    def watch(self, pid: int, creation: Creation) -> None:
        composite, context = creation.composite, self._context
        if composite is None or not composite.type.process_noun:
            return
        workers = next((each for each in list(self._watched.values()) if each.composite is composite), None)
        if workers is None:
            watch = weakref.ref(composite.ref(), lambda ref: context.patches.notify("process", self._died, composite))
            workers = _Workers(composite, creation, watch, context.system.command(pid))
        self._watched[pid] = workers
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)

    def forget_finished(self) -> None:
        for pid in [pid for pid, workers in list(self._watched.items()) if not workers.creation.scope.open]:
            self._watched.pop(pid, None)
        if not self._watched:
            self._stop_listening()

    def _stop_listening(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
        self._phases.move_to_end("stop")

    def _is_collecting(self) -> bool:
        # If another thread drops an object while a check collects, it was no garbage.
        in_other_thread = self._context.checking and unmocked.get_ident() != self._context.test_thread
        return next(reversed(self._phases)) == "start" and not in_other_thread

    def _ended(self, pid: int, status: int) -> None:
        # The object's own callback comes before ours. A Pool's stops its workers, and an executor's has a thread do it.
        if (workers := self._watched.get(pid)) and workers.composite.ref() is None:
            workers.ran_on.add(pid)
        else:
            self._watched.pop(pid, None)

    def _died(self, composite: Composite) -> None:
        own = {pid: workers for pid, workers in list(self._watched.items()) if workers.composite is composite}
        if own and self._is_collecting():
            workers = next(iter(own.values()))
            workers.ran_on.update([pid for pid in own if self._context.system.process(pid)])
            self._found.add(found := Collected(workers, self._context, by_user=self._users_calls > 0))
            self._context.add(found)
        else:
            for pid in own:
                self._watched.pop(pid, None)

    def _wrap_collect(self, collect: Call) -> Call:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._context.checking:
                return collect(*args, **kwargs)
            for found in list(self._found):
                found.by_user |= found.creation.scope is self._context.current
            self._users_calls += 1
            try:
                return collect(*args, **kwargs)
            finally:
                self._users_calls -= 1

        return wrapper
