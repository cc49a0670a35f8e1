"""Fixtures that are wider than one test, as owners."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from pytest_torchguard.model import Finding, Owner
from pytest_torchguard.plugin import internals
from pytest_torchguard.plugin.judge import Judge, code_of
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.patching import Call
from pytest_torchguard.trackers.births import Tenure

__tracebackhide__ = True

_XUNIT = re.compile(r"_+(?:xunit|unittest)_(setup_module|setup_class|setUpClass)_fixture")


class _Fixture:
    #: What the guarded tests that used it allow, taken together.
    guarding: MarkOptions | None = None
    failed = user_raised = False

    def __init__(self, tenure: Tenure, definition: Any) -> None:
        self.tenure = tenure
        self.name: str = definition.argname
        self.function: object = definition.func


class WiderFixtures:
    def __init__(self, judge: Judge, before_teardown: Callable[[], pytest.Item | None]) -> None:
        """`before_teardown` judges the test that is being torn down, if there is one, and returns it."""
        self._judge = judge
        self._ledger = judge.ledger
        self._before_teardown = before_teardown
        self._live: dict[object, _Fixture] = {}
        self.interrupted = False
        self.judged: set[str] = set()
        #: Findings that no report has carried yet.
        self.findings: list[Finding] = []
        # No hook runs before a fixture's teardown, or after pytest has let go of its value.
        self._ledger.scene.patches.wrap(internals.fixture_type(), "finish", self._wrap_finish)

    @property
    def names(self) -> list[str]:
        return [fixture.name for fixture in self._live.values()]

    def _owner(self, definition: Any, node: Any) -> Owner:
        if xunit := _XUNIT.match(definition.argname):
            module = vars(node.obj) if xunit[1] == "setup_module" else {}
            return Owner("fixture", f"{node.nodeid}::{'setUpModule' if 'setUpModule' in module else xunit[1]}")
        code = code_of(definition.func)
        file = self._ledger.scene.sources.short(code.co_filename) if code else definition.baseid
        return Owner("fixture", f"{file}::{definition.argname}")

    @contextlib.contextmanager
    def setting_up(self, definition: Any, request: pytest.FixtureRequest) -> Iterator[None]:
        tenure = Tenure(self._owner(definition, request.node))
        tenure.guarded = self._ledger.scene.current.guarded
        test_class = request.cls if request.scope == "class" else None
        tenure.roots = lambda: [*internals.fixture_holdings(definition), *_class_data(test_class)]
        fixture = self._live[definition] = _Fixture(tenure, definition)
        try:
            with self._ledger.running(tenure):
                yield
        except BaseException:
            fixture.failed = True
            raise
        finally:
            self._ledger.fixtures.append(tenure)

    def used_by(self, item: pytest.Item, guarding: MarkOptions | None, *, raised: bool) -> None:
        used = internals.fixtures_used(item) if self._live else ()
        for fixture in self._live.values():
            if fixture.name in used:
                fixture.user_raised |= raised
                if guarding and guarding is not fixture.guarding:
                    fixture.tenure.guarded = True
                    fixture.guarding = _together(fixture.guarding or guarding, guarding)

    def _wrap_finish(self, finish: Call) -> Call:
        def wrapper(definition: Any, *args: Any, **kwargs: Any) -> None:
            fixture = self._live.get(definition)
            if fixture is None or not self._ledger.scene.patches.active:
                finish(definition, *args, **kwargs)
                return
            item = self._before_teardown()
            del self._live[definition]
            self._ledger.enter(fixture.tenure)
            try:
                finish(definition, *args, **kwargs)
            except BaseException:
                fixture.failed = True
                raise
            finally:
                self._close(fixture, item)

        return wrapper

    def _close(self, fixture: _Fixture, item: pytest.Item | None) -> None:
        judge, tenure = self._judge, fixture.tenure
        if tenure in self._ledger.fixtures:
            self._ledger.fixtures.remove(tenure)
        if fixture.guarding and not self.interrupted:
            if not fixture.failed:
                self.judged.add(tenure.owner.name)
            if judge.is_suspicious(tenure):
                raised = fixture.failed or fixture.user_raised
                found = judge.findings(tenure, fixture.guarding, fixture.function, item, self.names, raised=raised)
                self.findings += [judge.policy.conclude(finding, failed_anyway=fixture.failed) for finding in found]
        self._ledger.leave(tenure)
        self._ledger.close(tenure)


def _class_data(cls: type | None) -> list[object]:
    """Like setUpClass, a class fixture keeps things on the class."""
    return list(vars(cls).values()) if cls else []


def _together(first: MarkOptions, second: MarkOptions) -> MarkOptions:
    if first == second:
        return second
    graces = [grace for grace in (first.grace, second.grace) if grace is not None]
    return first._replace(allow=tuple(dict.fromkeys(first.allow + second.allow)), grace=max(graces, default=None))
