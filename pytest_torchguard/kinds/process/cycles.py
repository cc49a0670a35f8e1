"""Workers that only a garbage collection stops, because their loader or pool is in a reference cycle.

Python's automatic collection and a check's own give the same finding, since chance decides which of them comes first.
"""

from __future__ import annotations

import gc
import weakref
from dataclasses import dataclass, field
from typing import Any

from pytest_torchguard.model import counted
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Composite, Creation, Description, Tracked, next_moment

__tracebackhide__ = True


@dataclass(eq=False)
class _Workers:
    composite: Composite
    creation: Creation
    #: Calls back when their object dies, but only while someone keeps it.
    watch: weakref.ref[Any]
    began: int = field(default_factory=next_moment)
    pids: list[int] = field(default_factory=list)
    command: str = ""


class Collected(Tracked):
    holdable = False

    def __init__(self, workers: _Workers, context: TrackerContext, *, by_user: bool) -> None:
        self._workers = workers
        self._context = context
        #: Whether the user's own `gc.collect()` has stopped them, or would have done.
        self.by_user = by_user
        self.kind = workers.composite.type.kind or "process"
        self.creation = Creation(workers.creation.scope, workers.creation.stack, workers.composite)

    def alive(self) -> bool:
        # After an error the cycle is its traceback's, and not the test's fault.
        return not self._workers.composite.reported and self._context.last_error < self._workers.began

    def describe(self) -> Description:
        workers, whole = self._workers, self._workers.composite.type
        return Description(
            workers.command,
            whole.subject,
            summary=f"{counted(len(workers.pids), whole.process_noun)} ran on until a garbage collection",
            warn_reason=f"the {whole.title} was in a reference cycle, and has gone by now",
            note_reason="it was in a reference cycle, and your own gc.collect() stops it" if self.by_user else "",
            fix=f"Break the cycle, or let go of it by hand. {whole.fix}",
        )

    def after_exit(self) -> None:
        return None


class Cycles:
    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        self._watched: dict[Composite, _Workers] = {}
        self._found: weakref.WeakSet[Collected] = weakref.WeakSet()
        #: While a collection runs: its thread, and what had not been stopped when it began.
        self._collection: tuple[int, list[_Workers]] | None = None
        self._users_calls = 0
        # Nothing else tells a call of it from an automatic collection (cpython Modules/gcmodule.c).
        context.patches.wrap(gc, "collect", self._wrap_collect)
        context.cleanups.callback(self._stop_listening)

    def watch(self, pid: int, creation: Creation) -> None:
        composite, notify = creation.composite, self._context.patches.notify
        if composite is None or not composite.type.process_noun:
            return
        if composite not in self._watched:
            watch = weakref.ref(composite.ref(), lambda ref: notify("process", self._died, composite))
            self._watched[composite] = _Workers(composite, creation, watch)
        self._watched[composite].pids.append(pid)
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)

    def forget_finished(self) -> None:
        for composite in [each for each, workers in list(self._watched.items()) if not workers.creation.scope.open]:
            self._watched.pop(composite, None)
        if not self._watched:
            self._stop_listening()

    def _stop_listening(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: object) -> None:
        self._collection = self._context.patches.notify("process", self._running) if phase == "start" else None

    def _running(self) -> tuple[int, list[_Workers]]:
        running = [workers for workers in list(self._watched.values()) if workers.composite.running()]
        for workers in running:
            workers.command = workers.command or self._context.system.command(workers.pids[0])
        return unmocked.get_ident(), running

    def _died(self, composite: Composite) -> None:
        workers, (thread, running) = self._watched.pop(composite, None), self._collection or (None, [])
        # If another thread drops it just now, it was no garbage.
        if workers and workers in running and thread == unmocked.get_ident():
            found = Collected(workers, self._context, by_user=self._users_calls > 0)
            self._found.add(found)
            self._context.add(found)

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
