"""The hooks that count host memory around each test, and the places in which pytest lets a test keep it."""

from __future__ import annotations

import collections
import gc
from collections.abc import Callable, Iterable
from typing import TypeVar

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.heap.roots import Root
from pytest_torchguard.heap.walk import ATOMS
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.growth import Growth
from pytest_torchguard.memory.holders import Place
from pytest_torchguard.memory.progress import ProgressWriter
from pytest_torchguard.model import SESSION, Owner, function_key
from pytest_torchguard.plugin import internals
from pytest_torchguard.plugin.references import Tracebacks
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.tracking.tracked import UNOWNED, OwnerScope

T = TypeVar("T")
MEMORY = "memory"


class MemoryWatch:
    def __init__(
        self,
        config: pytest.Config,
        items: list[pytest.Item],
        scopes: Scopes,
        tracebacks: Tracebacks,
        watcher: Mailbox | None,
    ) -> None:
        self._items = items
        self._scopes = scopes
        self._context = context = scopes.context
        self._tracebacks = tracebacks
        #: The tests and fixtures that are guarded, and those that have had their finding already.
        self.guarded: dict[Owner, MarkOptions] = {}
        self.reported: set[Owner] = set()
        with context.check_under_way():
            self.growth = Growth(context, self._places, getattr(config, "workerinput", {}).get("workercount", 1))
        self._progress = ProgressWriter(watcher, self.growth.counting)
        context.on_switch.append(self._on_switch)

    def _on_switch(self, scope: OwnerScope) -> None:
        # The time between two owners is the first one's, because pytest lets go of its objects only then.
        if scope is not UNOWNED:
            self._context.patches.notify(MEMORY, self._switched_to, scope)

    def _switched_to(self, scope: OwnerScope) -> None:
        was_a_fixture = self.growth.counting.running.owner.type == "fixture"
        self.growth.counting.switched_to(scope)
        if was_a_fixture:  # its first test may be killed
            self._progress.post_totals()

    def of_fixtures(self) -> list[object]:
        return [value for fixture in self._scopes.fixtures for value in fixture.roots()]

    def _places(self) -> list[Place]:
        of_tests: dict[tuple[str, str], list[Root]] = collections.defaultdict(list)
        pytests_own = []
        for item in self._items:
            parameters = callspec.params if (callspec := vars(item).get("callspec")) else {}
            found = [Root("", name, value) for name, value in parameters.items() if id(type(value)) not in ATOMS]
            if found:
                of_tests[function_key(item.nodeid), "parameters"] += found
            if (instance := internals.instance_of(item)) is not None:
                of_tests[function_key(item.nodeid), "self"].append(Root("", "self", instance))
            pytests_own += internals.kept_by_item(item)
        places = [Place(f"{function} {what}", found, function) for (function, what), found in of_tests.items()]
        meant = {"fixtures": self.of_fixtures(), "pytest": pytests_own}
        return places + [Place(name, [Root("", name, values)], sort="meant") for name, values in meant.items()]

    def searching(self, default: T, search: Callable[[], T], *outlasted: type[BaseException]) -> T:
        context = self._context
        self.growth.collects_by_itself = gc.isenabled() and gc.get_threshold()[0] > 0  # we are about to pause it
        with context.clock.paused(), context.faults.outlasting(*outlasted), context.check_under_way():
            return context.faults.attempt(MEMORY, default, context.system.spare.lend_to, search)

    def let_go(self, drop: Callable[[], None] | None = None) -> None:
        """Of the locals of failed tests, or of all that `drop` makes pytest let go of."""
        with self._context.clock.timing():
            (drop or self._tracebacks.drop_locals)()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """Only now has pytest let go of the test's arguments."""
        if self._context.patches.active and self._context.faults.attempt(MEMORY, False, self._count, nodeid):
            self.searching(None, lambda: self._search_after(function_key(nodeid)), BaseException)

    def _count(self, nodeid: str) -> bool:
        if not self.growth.after_test():
            return False
        self._progress.post_totals()
        return self.growth.is_due(function_key(nodeid))

    def _search_after(self, function: str) -> None:
        self.let_go()
        self.growth.search_after(function)
        self.growth.after_test()
        self._progress.post_totals()
        self._progress.post_causes(self._of_guarded(self.growth.found()))

    def causes(self) -> list[Cause]:
        """At the end of the session."""

        def search() -> list[Cause]:
            self.growth.counting.end_tests()
            self.growth.after_test()
            if self.growth.has_kept_much():
                self.let_go()
                self.growth.search_in_full()
            self._progress.finish()
            return self._of_guarded([*self.growth.found(), *self.growth.not_found()])

        return self.searching([], search, BaseException) if self.guarded else []

    def _of_guarded(self, causes: Iterable[Cause]) -> list[Cause]:
        """Without the owners whose marks accept it."""

        def counts(owner: Owner, cause: Cause) -> bool:
            if (marks := self.guarded.get(owner)) is None or owner in self.reported:
                return owner is SESSION
            return not any(rule.matches(MEMORY, cause.names, (), "") for rule in marks.allow)

        left = (
            cause._replace(shares={owner: size for owner, size in cause.shares.items() if counts(owner, cause)})
            for cause in causes
        )
        return [cause for cause in left if any(cause.shares.values())]
