"""The hooks that count host memory around each test, and the places in which pytest lets a test keep it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.heap.roots import Root
from pytest_torchguard.heap.walk import ATOMS, reached
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.growth import Growth
from pytest_torchguard.memory.holders import Place
from pytest_torchguard.memory.progress import ProgressWriter
from pytest_torchguard.model import SESSION, Owner, function_key, under_rules
from pytest_torchguard.plugin import internals
from pytest_torchguard.plugin.references import Tracebacks
from pytest_torchguard.policy.settings import MarkOptions, Settings
from pytest_torchguard.system.log import Mailbox

if TYPE_CHECKING:
    from pytest_torchguard.blame.findings import Reported

T = TypeVar("T")
KIND = "memory"


class MemoryWatch:
    def __init__(
        self,
        items: list[pytest.Item],
        scopes: Scopes,
        settings: Settings,
        tracebacks: Tracebacks,
        watcher: Mailbox | None,
    ) -> None:
        self._items = items
        self._scopes = scopes
        self._context = context = scopes.context
        self._settings = settings
        #: The tests and fixtures that are guarded.
        self.guarded: dict[Owner, MarkOptions] = {}
        #: The tests that have had their finding already.
        self._failed: set[Owner] = set()
        self._tracebacks = tracebacks
        #: Whether a rule may make a test fail, which can't wait for the end of the run.
        self._is_enforced = any(rule.kind in (KIND, "*") for rule in settings.fail)
        with context.check_under_way():
            self._growth = Growth(context, self._places)
        self._progress = ProgressWriter(watcher, self._growth.counting)
        context.on_switch.append(lambda scope: context.patches.notify(KIND, self._growth.counting.switched_to, scope))

    def _places(self) -> list[Place]:
        of_tests: dict[tuple[str, str], list[Root]] = collections.defaultdict(list)
        pytests_own = []
        for item in self._items:
            parameters = getattr(getattr(item, "callspec", None), "params", {})
            found = [Root("", name, value) for name, value in parameters.items() if id(type(value)) not in ATOMS]
            if found:
                of_tests[function_key(item.nodeid), "parameters"] += found
            if (instance := internals.instance_of(item)) is not None:
                of_tests[function_key(item.nodeid), "self"].append(Root("", "self", instance))
            pytests_own += internals.kept_by_item(item)
        of_fixtures = [value for fixture in self._scopes.fixtures for value in fixture.roots()]
        places = [Place(f"{function} {what}", found, function) for (function, what), found in of_tests.items()]
        meant = {"fixtures": of_fixtures, "pytest": pytests_own}
        return places + [Place(name, [Root("", name, values)], sort="meant") for name, values in meant.items()]

    def _searching(self, default: T, search: Callable[[], T], *outlasted: type[BaseException]) -> T:
        context = self._context
        with context.clock.paused(), context.faults.outlasting(*outlasted), context.check_under_way():
            return context.faults.attempt(KIND, default, context.system.spare.lend_to, search)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """Only now has pytest let go of the test's arguments."""
        if self._context.patches.active and self._context.faults.attempt(KIND, False, self._count, nodeid):
            self._searching(None, lambda: self._search_after(function_key(nodeid)), BaseException)

    def _count(self, nodeid: str) -> bool:
        if not self._growth.after_test():
            return False
        self._progress.post_totals()
        return self._growth.is_due(function_key(nodeid))

    def _search_after(self, function: str) -> None:
        with self._context.clock.timing():
            self._tracebacks.drop_locals()
        self._growth.search_after(function)
        self._growth.after_test()
        self._progress.post_totals()
        self._progress.post_causes(self._of_guarded(self._growth.found()))

    def causes(self, *, search: bool) -> list[Cause]:
        """At the end of the session. Without a `search`, those that are known already."""

        def find() -> list[Cause]:
            self._progress.finish()
            if not search:
                return self._of_guarded(self._growth.found())
            if self._growth.has_kept_much():
                with self._context.clock.timing():
                    self._tracebacks.drop_locals()
                self._growth.search_in_full()
            return self._of_guarded([*self._growth.found(), *self._growth.not_found()])

        return self._searching([], find, BaseException) if self.guarded else []

    def _of_guarded(self, causes: Iterable[Cause]) -> list[Cause]:
        """Without the owners whose marks accept it."""

        def counts(owner: Owner, cause: Cause) -> bool:
            if (marks := self.guarded.get(owner)) is None or owner in self._failed:
                return owner is SESSION
            return not any(rule.matches(KIND, cause.names, (), "") for rule in marks.allow)

        left = (
            cause._replace(shares={owner: size for owner, size in cause.shares.items() if counts(owner, cause)})
            for cause in causes
        )
        return [cause for cause in left if any(cause.shares.values())]

    def check(self, owner: Owner, marks: MarkOptions, drop: Callable[[], None]) -> list[Reported]:
        """For a guarded test that has been torn down. `drop` makes pytest let go of it."""
        self.guarded[owner] = marks
        return self._enforced(owner, marks, self._causes_now(owner, drop)) if self._is_enforced else []

    def _causes_now(self, owner: Owner, drop: Callable[[], None] = lambda: None) -> list[Cause]:
        """Those of one test, if a rule may make it fail."""

        def search() -> list[Cause]:
            growth = self._growth
            if not growth.has_kept_much(gain := growth.counting.totals.of(owner)):
                return []
            with self._context.clock.timing():
                drop()
            growth.search_in_full(gain)
            handles = {holder.handle: key for key, holder in growth.holders.known.items() if gain in holder.shares}
            of_fixtures = [value for fixture in self._scopes.fixtures for value in fixture.roots()]
            meant = {handles[handle] for handle in reached(of_fixtures, handles)}  # type: ignore[index]
            found = (each for each in (*growth.found(), *growth.not_found()) if each.key not in meant)
            return [each._replace(shares={owner: each.shares[owner]}) for each in found if owner in each.shares]

        return self._searching([], search) if self._is_enforced else []

    def _enforced(self, owner: Owner, marks: MarkOptions, causes: list[Cause]) -> list[Reported]:
        """Those that a rule makes fail. The others wait for the end of the run, as they may still be given back."""
        if not causes or owner in self._failed:
            return []
        from pytest_torchguard.blame.findings import Reported
        from pytest_torchguard.memory.notes import to_notes

        ruled = [under_rules(note, self._settings.rules(marks.allow)) for note in to_notes(causes, self._settings)]
        failing = [each for each in ruled if each.severity == "fail" and each.owner == owner]
        self._failed.update(each.owner for each in failing)
        return [Reported(each, [], is_proven=False) for each in failing]

    def begin_block(self, owner: Owner, marks: MarkOptions) -> Callable[[], list[Reported]]:
        """Returns the check for the end of a `leak_guard.block()`."""
        before = {(cause.sort, cause.key): cause.shares[owner] for cause in self._causes_now(owner)}

        def check() -> list[Reported]:
            sizes = (
                (each, each.shares[owner] - before.get((each.sort, each.key), 0)) for each in self._causes_now(owner)
            )
            return self._enforced(
                owner, marks, [each._replace(shares={owner: size}) for each, size in sizes if size > 0]
            )

        return check
