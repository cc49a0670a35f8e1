"""The hooks that count host memory around each test, and the places in which pytest lets a test keep it."""

from __future__ import annotations

import collections
import functools
import gc
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import pytest

from pytest_torchguard.blame.options import CheckOptions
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
from pytest_torchguard.policy.settings import MarkOptions, Settings
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.tracking.tracked import UNOWNED, OwnerScope

if TYPE_CHECKING:
    from pytest_torchguard.blame.findings import Reported

T = TypeVar("T")
MEMORY = "memory"


class MemoryWatch:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        items: list[pytest.Item],
        scopes: Scopes,
        tracebacks: Tracebacks,
        watcher: Mailbox | None,
    ) -> None:
        self._settings = settings
        self._items = items
        self._scopes = scopes
        self._context = context = scopes.context
        self._tracebacks = tracebacks
        #: The tests and fixtures that are guarded, and those that have had their finding already.
        self.guarded: dict[Owner, MarkOptions] = {}
        self._reported: set[Owner] = set()
        with context.check_under_way():
            self._growth = Growth(context, self._places, getattr(config, "workerinput", {}).get("workercount", 1))
        self._progress = ProgressWriter(watcher, self._growth.counting)
        context.on_switch.append(functools.partial(context.patches.notify, MEMORY, self._switched_to))

    def _switched_to(self, scope: OwnerScope) -> None:
        if scope is UNOWNED:
            return  # the time between two owners is the first one's, because pytest lets go of its objects only then
        was_a_fixture = self._growth.counting.running.owner.type == "fixture"
        self._growth.counting.switched_to(scope)
        if was_a_fixture:  # its first test may be killed
            self._progress.post_totals()

    def check_test(self, owner: Owner, marks: MarkOptions, options: Callable[[], CheckOptions]) -> list[Reported]:
        """A guarded test has been torn down. Its notes wait for the end of the run, unless a rule makes them fail."""
        self.guarded[owner] = marks
        return []

    def begin_block(self, owner: Owner, marks: MarkOptions) -> Callable[[], list[Reported]]:
        """Returns the check for the end of a `leak_guard.block()`."""
        return list

    def _of_fixtures(self) -> list[object]:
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
        meant = {"fixtures": self._of_fixtures(), "pytest": pytests_own}
        return places + [Place(name, [Root("", name, values)], sort="meant") for name, values in meant.items()]

    def _searching(self, default: T, search: Callable[[], T], *outlasted: type[BaseException]) -> T:
        context = self._context
        self._growth.collects_by_itself = gc.isenabled() and gc.get_threshold()[0] > 0  # we are about to pause it
        with context.clock.paused(), context.faults.outlasting(*outlasted), context.check_under_way():
            return context.faults.attempt(MEMORY, default, context.system.spare.lend_to, search)

    def _let_go(self, drop: Callable[[], None] | None = None) -> None:
        """Of the locals of failed tests, or of all that `drop` makes pytest let go of."""
        with self._context.clock.timing():
            (drop or self._tracebacks.drop_locals)()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """Only now has pytest let go of the test's arguments."""
        if self._context.patches.active and self._context.faults.attempt(MEMORY, False, self._count, nodeid):
            self._searching(None, lambda: self._search_after(function_key(nodeid)), BaseException)

    def _count(self, nodeid: str) -> bool:
        if not self._growth.after_test():
            return False
        self._progress.post_totals()
        return self._growth.is_due(function_key(nodeid))

    def _search_after(self, function: str) -> None:
        self._let_go()
        self._growth.search_after(function)
        self._growth.after_test()
        self._progress.post_totals()
        self._progress.post_causes(self._of_guarded(self._growth.found()))

    def causes(self) -> list[Cause]:
        """At the end of the session."""

        def search() -> list[Cause]:
            self._growth.counting.end_tests()
            self._growth.after_test()
            if self._growth.has_kept_much():
                self._let_go()
                self._growth.search_in_full()
            self._progress.finish()
            return self._of_guarded([*self._growth.found(), *self._growth.not_found()])

        return self._searching([], search, BaseException) if self.guarded else []

    def _of_guarded(self, causes: Iterable[Cause]) -> list[Cause]:
        """Without the owners whose marks accept it."""

        def counts(owner: Owner, cause: Cause) -> bool:
            if (marks := self.guarded.get(owner)) is None or owner in self._reported:
                return owner is SESSION
            return not any(rule.matches(MEMORY, cause.names, (), "") for rule in marks.allow)

        left = (
            cause._replace(shares={owner: size for owner, size in cause.shares.items() if counts(owner, cause)})
            for cause in causes
        )
        return [cause for cause in left if any(cause.shares.values())]
