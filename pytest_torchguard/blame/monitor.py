"""The engine. It knows nothing of pytest, and this is the file to read first.

    with monitor.scope(owner) as scope:       # what is created in here belongs to this owner
        ...
    findings = monitor.check(scope, options)  # what of that is still there
    monitor.close(scope)

Each kind in `kinds/` has a tracker, which patches the calls that create its resources. Whenever the running owner
changes, the monitor polls the trackers, and adds each new resource to the scope that created it. A test spans several
of pytest's hooks, so there `enter` and `leave` take the place of the `with` block.

A leak takes these forms on its way:

    Creation   who made a resource and where, as a patched call records it
    Tracked    the resource, which can tell whether it is still alive
    Group      all the resources of one object, such as a Pool's processes and pipes
    Leak       a group as it was described at one moment
    Finding    the leak in words, with its verdict. It is plain data
"""

import collections
import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from pytest_torchguard.blame.cleanup import CleanUp
from pytest_torchguard.blame.device_memory import join_by_tensor
from pytest_torchguard.blame.findings import Reported, split_off_accepted, to_findings
from pytest_torchguard.blame.groups import Group, Leak, group_parts, reported_kind
from pytest_torchguard.blame.native_objects import remember_as_old, remember_user_globals
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.ownership import held_by, split_by_fixture
from pytest_torchguard.blame.proof import mark_unproven
from pytest_torchguard.blame.sizes import add_up, without_small_totals
from pytest_torchguard.blame.waiting import wait_and_collect
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.kinds.state import StateTracker
from pytest_torchguard.model import Finding, Owner, State
from pytest_torchguard.system.faults import Faults, came_from_signal_handler
from pytest_torchguard.system.imports import CHECK as IMPORT_TRACKING
from pytest_torchguard.system.interpreter import check_private_names
from pytest_torchguard.system.patching import put_back_after_pickling
from pytest_torchguard.system.source_files import RawFrame
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext, TrackingOptions
from pytest_torchguard.tracking.explanations import Failure, explain
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import UNOWNED, Hint, OwnerScope, Tracked

_MOST_REMEMBERED = 10_000
_PRUNE_EVERY = 4096
_BLAME, _CLEAN_UP, _EXPLANATIONS = "blame", "clean-up", "explanations"


class Monitor:
    def __init__(self, options: TrackingOptions, faults: Faults) -> None:
        self.context = TrackerContext(options, faults, [each for kind in KINDS.values() for each in kind.composites])
        self._trackers: dict[str, Tracker] = {}
        #: The scopes that have been entered and not left. The last is the one that is running.
        self._running = [UNOWNED]
        #: The scopes of the wider fixtures that are set up, the oldest first.
        self._fixtures: list[OwnerScope] = []
        #: What finished owners left behind, to explain later failures with.
        self._past: collections.deque[Tracked] = collections.deque(maxlen=_MOST_REMEMBERED)
        self._seen_early: dict[OwnerScope, list[Reported]] = {}
        self._excused: set[tuple[Owner, str, tuple[RawFrame, ...]]] = set()
        self._to_undo: dict[OwnerScope, list[Reported]] = {}
        self._polling = False
        self._before_first_test = True
        self._may_have_searched = False

        with faults.contained(IMPORT_TRACKING):
            self.context.imports.install(self._import_begins)
        check_private_names(self.context.imports)
        wanted = [kind for kind in KINDS.values() if kind.name not in options.kinds_off]
        needed = {name for kind in wanted for name in (kind.name, *kind.uses)}
        for kind in KINDS.values():
            if kind.name in needed:
                self.context.imports.when_loaded(kind.name, kind.module, functools.partial(self._start_tracker, kind))

    def _start_tracker(self, kind: Kind, module: object) -> None:
        # A new dict, because another thread may import the module while this one polls.
        self._trackers = {**self._trackers, kind.name: kind.tracker(self.context)}

    def watch(self, state: State) -> None:
        """From now on, also watch this state of the project's own."""
        if isinstance(tracker := self._trackers.get("state"), StateTracker):
            tracker.watch(state)

    def stop(self) -> None:
        """Undo every patch."""
        self.context.cleanups.close()

    # Checking

    def check(self, scope: OwnerScope, options: CheckOptions) -> list[Finding]:
        """What the scope's owner has left behind. Each leak is returned once, by the first check that finds it."""
        if scope is self.context.current:
            self.poll()
        early = self._seen_early.pop(scope, [])
        ended_by_others = [each.finding for each in early if not self.context.alive(each.parts)]
        if self.context.alive(scope.tracked):
            with self.checking(scope, options):
                options.runner.drop()
                self.poll()  # a context manager that only a traceback kept has put its setting back by now
                return ended_by_others + self.mark_reported(scope, self._find_leaks(scope, scope.tracked, options))
        return ended_by_others

    def _find_leaks(
        self,
        scope: OwnerScope,
        tracked: list[Tracked],
        options: CheckOptions,
        *,
        ignore_held_by: Iterable[object] = (),
        hand_over: bool = True,
    ) -> list[Reported]:
        """The steps of every check."""
        if _BLAME in self.context.faults:
            return []
        tracked = self._follow_hints(tracked)
        known = set(scope.tracked)
        groups = group_parts(tracked, self.context)  # a Pool's processes, threads and pipes are one leak
        groups, of_fixtures = split_by_fixture(without_small_totals(groups), self._fixtures, self.context)
        if hand_over:
            self._hand_to_fixtures(scope, of_fixtures)
        of_runner = set(held_by([*options.runner.permanent(), *ignore_held_by], groups, self.context, "pytest"))
        for group in () if ignore_held_by else of_runner:
            self._excuse(group.main_part, scope.owner)
        groups = [group for group in groups if group not in of_runner]
        accepted, groups = split_off_accepted(groups, scope, options, self.context)
        leaks = wait_and_collect(add_up(groups, self.context), scope, options, self.context)
        mark_unproven(leaks, self.context)
        leaks = join_by_tensor(self._without_expected_memory(leaks, scope))  # a tensor and its graph are one leak
        self.poll()  # a finalizer may have raised during the collection
        events = [item for item in scope.tracked if item not in known and not item.holdable]
        leaks += [leak for group in group_parts(events, self.context) if (leak := group.describe(self.context))]
        return to_findings(accepted + leaks, scope, options, self.context)

    def _without_expected_memory(self, leaks: list[Leak], scope: OwnerScope) -> list[Leak]:
        """Leave out the device memory that torch is known to keep for reuse."""
        expected = {leak for leak in leaks if leak.group.unheld and leak.descriptions[0].expected_if_unheld}
        for leak in leaks:
            if leak in expected or leak.group.kept_with:
                self._excuse(leak.group.main_part, scope.owner)
        return [leak for leak in leaks if leak not in expected]

    def _follow_hints(self, tracked: list[Tracked]) -> list[Tracked]:
        """These resources, and those that their hints lead to."""
        tracked = list(tracked)
        for hint in [item for item in tracked if isinstance(item, Hint) and self.context.is_alive(item)]:
            with self.context.faults.contained(hint.kind):
                for item in hint.search():
                    self.assign(item, hint.creation.scope)
                    tracked.append(item)
        return tracked

    def search(self, kinds: Collection[str]) -> list[Tracked]:
        """All that only a costly search can find, whoever created it. Call it inside `checking`."""
        found: list[Tracked] = []
        for kind, tracker in self._trackers.items():
            if kind in kinds and kind not in self.context.faults:
                with self.context.faults.contained(kind):
                    found += tracker.search()
        return found

    def _end_search(self) -> None:
        if self._may_have_searched:
            self._may_have_searched = False
            for tracker in self._trackers.values():
                tracker.end_search()

    def check_early(self, scope: OwnerScope, options: CheckOptions) -> None:
        """Call this before someone else's clean-up, if the runner can't let go of the owner's objects yet.

        A leak that this clean-up happens to end is then still reported, by the `check` that follows.
        """
        if scope not in self._seen_early and self.context.alive(scope.tracked):
            with self.checking(scope, options):
                droppable = options.runner.droppable()
                self._seen_early[scope] = self._find_leaks(scope, scope.tracked, options, ignore_held_by=droppable)

    def clean_up(self, scope: OwnerScope, findings: list[Finding], options: CheckOptions) -> list[Finding]:
        """If clean-up is on, undo what the scope's checks have found. Returns the findings, which then say so."""
        if (leaks := self._to_undo.pop(scope, None)) and _CLEAN_UP not in self.context.faults:
            with self.checking(scope, options), self.context.faults.contained(_CLEAN_UP):
                clean_up = CleanUp(leaks, self.context)
                clean_up.release()
                self.poll()
                return [clean_up.with_outcome(finding) for finding in findings]
        return findings

    def preview(self, tracked: list[Tracked], options: CheckOptions) -> list[Finding]:
        """What a check of the running owner would say of these resources. They stay that owner's, and unreported."""
        scope = self.context.current
        with self.checking(scope, options):
            return [each.finding for each in self._find_leaks(scope, tracked, options, hand_over=False)]
        return []

    @contextlib.contextmanager
    def checking(self, scope: OwnerScope, options: CheckOptions) -> Iterator[None]:
        """Around the slow part of a check. A fault in it ends the block, and switches checking off."""
        # The scope runs again, so that an error in one of its objects' finalizers is its own.
        running = contextlib.nullcontext() if scope is self.context.current else self.running(scope)
        gc_was_enabled = gc.isenabled()
        gc.disable()  # so that we can tell what only our own collection frees
        try:
            self.context.checking = self._may_have_searched = True
            with self.context.faults.contained(_BLAME), options.pause_timeout(), running, warnings.catch_warnings():
                warnings.simplefilter("ignore", ResourceWarning)  # caused by us, as we let go of objects
                yield
        finally:
            self.context.checking = False
            if scope is self.context.current:  # its own code goes on
                self._end_search()
            if gc_was_enabled:
                gc.enable()

    def _hand_to_fixtures(self, scope: OwnerScope, held: Mapping[OwnerScope, list[Group]]) -> None:
        moved = {part: fixture for fixture, groups in held.items() for group in groups for part in group.parts}
        scope.tracked = [item for item in scope.tracked if item not in moved]
        for part, fixture in moved.items():
            part.creation.first_owner = part.creation.first_owner or scope.owner
            self.assign(part, fixture)
        for fixture in {fixture for part, fixture in moved.items() if part.native}:
            remember_as_old(fixture.roots(), self.context)

    def mark_reported(self, scope: OwnerScope, reported: list[Reported]) -> list[Finding]:
        """Take these leaks out of their scope, so that no later check finds them again."""
        parts = {part for each in reported for part in each.parts}
        for part in parts:
            if part.creation.composite:
                part.creation.composite.reported = True
        self._remember_native_objects(parts)
        self._remember(item for item in scope.tracked if item in parts)
        scope.tracked = [item for item in scope.tracked if item not in parts]
        if self.context.options.cleanup:
            self._to_undo.setdefault(scope, []).extend(reported)
        return [each.finding for each in reported]

    # Scopes

    def scope(self, owner: Owner) -> contextlib.AbstractContextManager[OwnerScope]:
        return self.running(OwnerScope(owner, guarded=True))

    @contextlib.contextmanager
    def running(self, scope: OwnerScope) -> Iterator[OwnerScope]:
        self.enter(scope)
        try:
            yield scope
        finally:
            self.leave(scope)

    @contextlib.contextmanager
    def inner_scope(self) -> Iterator[OwnerScope]:
        """A part of the running scope that can be checked alone. What is left in it passes to the outer scope."""
        outer = self.context.current
        inner = OwnerScope(outer.owner, outer.code, guarded=True, cpu_only=outer.cpu_only)
        try:
            with self.running(inner):
                yield inner
        finally:
            left, inner.tracked = inner.tracked, []
            for item in left:
                self.assign(item, outer)
            for leak in self._to_undo.pop(inner, ()):  # not yet, because the test may still use them
                self._to_undo.setdefault(outer, []).append(leak)
                for part in leak.parts:
                    part.creation.scope = outer
            self.close(inner)

    def enter(self, scope: OwnerScope) -> None:
        self.poll()
        if self._before_first_test and scope.owner.type == "test":
            self._before_first_test = False
            remember_user_globals(self.context)
        self._running.append(scope)
        self.context.switch_to(scope)

    def leave(self, scope: OwnerScope) -> None:
        self.poll()
        if scope in self._running:
            self._running.remove(scope)
        self.context.switch_to(self._running[-1])

    def close(self, scope: OwnerScope) -> None:
        """The scope's owner is finished, and will not be checked again."""
        scope.open, scope.roots = False, list
        self._seen_early.pop(scope, None)
        self._to_undo.pop(scope, None)
        if not (self._seen_early or self.context.checking):
            self._end_search()
        if scope.tracked:
            left = self._worth_keeping(scope.tracked)
            self._remember_native_objects(left)
            self._remember(left)
            scope.tracked = []

    def _remember(self, left: Iterable[Tracked]) -> None:
        # What counts only by its total explains no later error, and there may be enough of it to push out all else.
        self._past += [item for item in left if item.least_total is None]

    def add_fixture(self, scope: OwnerScope) -> None:
        """Until `remove_fixture`, what the scope's `roots` hold is this fixture's, whoever created it."""
        self._fixtures.append(scope)
        remember_as_old(scope.roots(), self.context)

    def has_fixture(self, scope: OwnerScope) -> bool:
        return scope in self._fixtures

    def remove_fixture(self, scope: OwnerScope) -> None:
        self._fixtures = [fixture for fixture in self._fixtures if fixture is not scope]

    def _remember_native_objects(self, settled: Iterable[Tracked]) -> None:
        """Objects that came with these resources must not be taken for the holders of a later test's."""
        if not self._before_first_test and any(item.native for item in settled):
            remember_user_globals(self.context)

    def _import_begins(self, module: str) -> Callable[[], None] | None:
        """What a module creates while a test imports it is the module's. Returns what ends that scope."""
        in_test_or_fixture = self.context.current.owner.type in ("test", "fixture")
        if not in_test_or_fixture or self._polling or unmocked.get_ident() != self.context.test_thread:
            return None
        scope = OwnerScope(Owner("collection", f"import {module}"), is_import=True)
        self.poll(inside_test=True)
        self.enter(scope)

        def end() -> None:
            try:
                self.poll(inside_test=True)
            finally:
                self.leave(scope)
                self.close(scope)

        return end

    # Polling

    def poll(self, *, inside_test: bool = False) -> None:
        """Add what has appeared since the last poll to the scope that created it.

        An error that a signal handler raises meanwhile is passed on only `inside_test`, where the test can get it.
        """
        if self._polling:
            return
        self._polling, faults, interrupted = True, self.context.faults, False
        try:
            put_back_after_pickling()
            if faults:
                self.context.imports.catch_up()
            for kind, tracker in self._trackers.items():
                try:
                    for item in tracker.poll() if kind not in faults else ():
                        self.assign(item, item.creation.scope)
                except Exception as error:
                    if inside_test and (came_from_signal_handler(error) or isinstance(error, RecursionError)):
                        raise
                    faults.record(kind, error)
                    interrupted |= kind not in faults
        finally:
            self._polling = False
        if interrupted:
            self.poll()

    def assign(self, item: Tracked, scope: OwnerScope) -> None:
        if owner := item.creation.first_owner:
            self._excuse(item, owner)
        if scope.open:
            item.creation.scope = scope
            scope.tracked.append(item)
            if len(scope.tracked) > scope.prune_at:  # a server fixture sees connections come and go
                scope.tracked = self._worth_keeping(scope.tracked)
                scope.prune_at = 2 * len(scope.tracked) + _PRUNE_EVERY

    def _excuse(self, item: Tracked, owner: Owner) -> None:
        """Remember that this owner made it and is not blamed. A format 1 baseline may still have an entry for it."""
        self._excused.add((owner, reported_kind(item, item.creation.composite), item.creation.stack))

    def _worth_keeping(self, tracked: list[Tracked]) -> list[Tracked]:
        return [item for item in tracked if not item.holdable or self.context.is_alive(item)]

    # Looking things up

    def known(self) -> list[Tracked]:
        """All that is remembered of every owner, roughly the oldest first."""
        scopes = dict.fromkeys([*self._fixtures, *self._running])
        return [*self._past, *(item for scope in scopes for item in scope.tracked)]

    def excused(self) -> list[Finding]:
        """What owners created and were not blamed for, because a singleton, a fixture or pytest has it. Not worded."""
        sources = self.context.sources
        return [
            Finding(kind, "note", owner, "", "", sources.origin(stack), sources.frames(stack))
            for owner, kind, stack in list(self._excused)
        ]

    def tracked_by(self, owner: Owner) -> list[Tracked]:
        """What a running owner has created, in its scope and in the inner ones."""
        return [item for scope in dict.fromkeys(self._running) if scope.owner == owner for item in scope.tracked]

    def explain(self, error: BaseException, stderr: str) -> list[str]:
        """Lines on the cause of a test's error, if leaks are known to cause it, and on what else may have."""
        if _EXPLANATIONS not in self.context.faults:
            with self.context.faults.contained(_EXPLANATIONS):
                self.poll()
                explanations = [each for kind in KINDS.values() for each in kind.explanations]
                failure = Failure("", known := self.known(), self.context)
                possible = [line for kind in KINDS.values() for line in kind.possible_causes(failure)]
                lines = explain(error, stderr, explanations, known, self.context) + possible
                if lines and len(self._past) == _MOST_REMEMBERED:
                    lines.append(f"Only the latest {_MOST_REMEMBERED:,} resources of earlier tests are remembered.")
                return lines
        return []

    def levels(self) -> dict[str, int]:
        """The live total of each kind that the timeline shows."""
        levels = {}
        for kind, tracker in self._trackers.items():
            if KINDS[kind].timeline_title:
                with self.context.faults.contained(kind):
                    levels[kind] = tracker.level()
        return levels
