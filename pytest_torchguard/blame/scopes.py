"""Which owner is running, and what each has created. It knows nothing of pytest.

    scope = OwnerScope(owner, guarded=True)
    with scopes.running(scope):             # what is created in here belongs to this owner
        ...
    leaks = check(scopes, scope, options)   # what of that is still there: see `check.py`
    scopes.close(scope)

Each kind has a tracker, which patches the calls that create its resources. Whenever the running owner changes, the
trackers are polled, and each new resource is put into the scope that created it.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Owner
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.interpreter import check_private_names
from pytest_torchguard.system.patching import put_back_after_pickling
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext, TrackingOptions
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import UNOWNED, Event, OwnerScope, Tracked, next_moment

MOST_REMEMBERED = 10_000
_PRUNE_EVERY = 4096
_AGES = "telling older objects"


class Scopes:
    def __init__(self, options: TrackingOptions, faults: Faults) -> None:
        self.context = context = TrackerContext(options, faults)
        #: The kinds that are loaded, also those that are switched off, and the trackers that run.
        self.kinds: list[Kind] = []
        self.trackers: dict[str, Tracker] = {}
        #: The wider fixtures that are set up, the oldest first. What one holds is its own, whoever created it.
        self.fixtures: list[OwnerScope] = []
        #: The scopes that have been entered and not left. The last is the one that is running.
        self.entered = [UNOWNED]
        #: What finished owners left behind, to explain later failures with.
        self.past: collections.deque[Tracked] = collections.deque(maxlen=MOST_REMEMBERED)
        self._polled: list[tuple[str, Callable[[], None]]] = []
        self._polling = False

        context.imports.install(self._import_begins)
        check_private_names(context.imports)
        for name, module in KINDS.started_by.items():
            context.imports.when_loaded(name, module, functools.partial(self._load, name))

    def _load(self, name: str, module: object) -> None:
        self.kinds.append(KINDS[name])
        self.context.stacks.composite_types += KINDS[name].composites
        wanted = [kind for kind in self.kinds if kind.name not in self.context.options.kinds_off]
        needed = {each for kind in wanted for each in (kind.name, *kind.uses)}
        for kind in self.kinds:
            if kind.name in needed and kind.name not in self.trackers:
                self.context.patches.notify(kind.name, self._start, kind)

    def _start(self, kind: Kind) -> None:
        tracker, added = kind.tracker(self.context), self.context.added
        self.trackers = {**self.trackers, kind.name: tracker}  # a new dict, because another thread may be reading it
        if kind.tracker.poll is not Tracker.poll:
            self._polled.append((kind.name, lambda: added.extend(tracker.poll())))

    def stop(self) -> None:
        """Undo every patch."""
        self.context.cleanups.close()

    # Who is running

    def enter(self, scope: OwnerScope) -> None:
        self.poll()
        self.entered.append(scope)
        self.context.switch_to(scope)

    def leave(self, scope: OwnerScope) -> None:
        self.poll()
        if scope in self.entered:
            self.entered.remove(scope)
        self.context.switch_to(self.entered[-1])

    @contextlib.contextmanager
    def running(self, scope: OwnerScope) -> Iterator[OwnerScope]:
        self.enter(scope)
        try:
            yield scope
        finally:
            self.leave(scope)

    @contextlib.contextmanager
    def inner(self) -> Iterator[OwnerScope]:
        """A part of the running scope that can be checked alone. What is left in it passes to the outer scope."""
        outer = self.context.current
        inner = OwnerScope(outer.owner, outer.code, guarded=True, cpu_only=outer.cpu_only)
        try:
            with self.running(inner):
                yield inner
        finally:
            self.move(list(inner.tracked), inner, outer)
            self.close(inner)

    def close(self, scope: OwnerScope) -> None:
        """The scope's owner is finished, and will not be checked again."""
        scope.open, scope.roots, scope.ended = False, list, next_moment()
        if scope.tracked:
            self._prune(scope)
            self.retire(scope, list(scope.tracked))
        if self.context.after_check and not self.context.checking:
            self.end_check()

    def reopen(self, scope: OwnerScope) -> None:
        """Give a closed scope back what it has left, so that it can be checked again. An event is over, though."""
        left = [item for item in self.past if item.creation.scope is scope and not isinstance(item, Event)]
        scope.open, scope.tracked = True, dict.fromkeys(left)
        self.past = collections.deque((item for item in self.past if item not in scope.tracked), MOST_REMEMBERED)
        for composite in filter(None, (item.creation.composite for item in left)):
            composite.reported = False

    def end_check(self) -> None:
        while self.context.after_check:
            self.context.after_check.pop()()

    def begin_tests(self) -> None:
        self.context.faults.attempt(_AGES, None, self.context.ages.note_collection)

    def add_fixture(self, scope: OwnerScope) -> None:
        self.fixtures.append(scope)
        with self.context.clock.paused():  # a tracker may walk all of the fixture's data
            for name, tracker in self.trackers.items():
                self.context.faults.attempt(name, None, tracker.note_fixture, scope)

    def _import_begins(self, module: str) -> Callable[[], None] | None:
        """What a module creates while a test imports it is the module's. Returns what ends that scope."""
        context = self.context
        in_test_or_fixture = context.current.owner.type in ("test", "fixture")
        if not in_test_or_fixture or self._polling or unmocked.get_ident() != context.test_thread:
            return None
        scope = OwnerScope(Owner("collection", f"import {module}"), is_import=True)
        with context.faults.outlasting():
            self.enter(scope)

        def end() -> None:
            try:
                with context.faults.outlasting():
                    self.poll()
                    context.faults.attempt(_AGES, None, context.ages.note_import, module)
            finally:
                self.leave(scope)
                self.close(scope)

        return end

    # What each has created

    def poll(self) -> None:
        """Put what has appeared since the last poll into the scope that created it."""
        if self._polling:
            return
        self._polling, faults, added = True, self.context.faults, self.context.added
        try:
            put_back_after_pickling()
            if faults:
                self.context.imports.catch_up()
            for name, poll in self._polled:
                faults.attempt(name, None, poll)
            while added:
                self.move([added[0]], UNOWNED, added[0].creation.scope)
                added.popleft()  # only now, in case a signal handler raises
        finally:
            self._polling = False

    def move(self, items: list[Tracked], source: OwnerScope, scope: OwnerScope) -> None:
        """Make them this scope's."""
        for item in items if scope.open else ():
            source.tracked.pop(item, None)
            item.creation.scope, scope.tracked[item] = scope, None
        if len(scope.tracked) > scope.prune_at:  # a server fixture sees connections come and go
            self._prune(scope)

    def _prune(self, scope: OwnerScope) -> None:
        scope.tracked = {item: None for item in scope.tracked if not item.holdable or self.context.alive([item])}
        scope.prune_at = 2 * len(scope.tracked) + _PRUNE_EVERY

    def retire(self, scope: OwnerScope, items: list[Tracked]) -> None:
        """Take them out of their scope, so that no later check finds them."""
        # What counts only by its total explains no later error, and there may be enough of it to push out all else.
        self.past += [item for item in items if item in scope.tracked and item.least_total is None]
        for item in items:
            scope.tracked.pop(item, None)

    def known(self) -> list[Tracked]:
        """All that is remembered of every owner, roughly the oldest first."""
        scopes = dict.fromkeys([*self.fixtures, *self.entered])
        return [*self.past, *(item for scope in scopes for item in scope.tracked)]
