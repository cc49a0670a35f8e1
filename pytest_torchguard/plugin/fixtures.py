"""Fixtures that are wider than one test. Each is an owner, with a scope of its own."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.model import Owner
from pytest_torchguard.plugin import internals
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.tracking.tracked import OwnerScope

__tracebackhide__ = True

# pytest runs setup_module, setup_class and setUpClass as fixtures with such names.
_XUNIT = re.compile(r"_+(?:xunit|unittest)_(setup_module|setup_class|setUpClass)_fixture")


def code_of(function: Any) -> CodeType | None:
    try:
        code = getattr(inspect.unwrap(function) if hasattr(function, "__wrapped__") else function, "__code__", None)
    except ValueError:  # its wrappers form a loop
        return None
    return code if isinstance(code, CodeType) else None


def owner_of(definition: Any, node: Any, sources: SourceFiles) -> Owner:
    if xunit := _XUNIT.match(definition.argname):
        module = vars(node.obj) if xunit[1] == "setup_module" else {}
        return Owner("fixture", f"{node.nodeid}::{'setUpModule' if 'setUpModule' in module else xunit[1]}")
    code = code_of(definition.func)
    return Owner("fixture", f"{sources.short(code.co_filename) if code else definition.baseid}::{definition.argname}")


@dataclass(eq=False)
class WiderFixture:
    """One set-up of such a fixture, until it has been checked."""

    definition: Any
    scope: OwnerScope
    #: What the marks of the guarded tests that used it say, taken together. None if no such test did.
    marks: MarkOptions | None = None
    #: Whether its own set-up or teardown raised.
    failed: bool = False


class WiderFixtures:
    def __init__(
        self, scopes: Scopes, before_teardown: Callable[[], None], after_teardown: Callable[[WiderFixture], None]
    ) -> None:
        self._scopes = scopes
        self._before_teardown = before_teardown
        self._after_teardown = after_teardown
        self._live: dict[object, WiderFixture] = {}
        # pytest has no hook that runs before a fixture's teardown, or after it has let go of the fixture's value.
        # This method does both, and nothing else does (pytest src/_pytest/fixtures.py).
        scopes.context.patches.wrap(internals.FixtureDef, "finish", self._wrap_finish)

    def definitions(self) -> list[object]:
        return list(self._live)

    @contextlib.contextmanager
    def setting_up(self, definition: Any, request: pytest.FixtureRequest) -> Iterator[None]:
        # Like setUpClass, a class fixture may keep things on the class.
        test_class = request.cls if request.scope == "class" else None
        scope = OwnerScope(
            owner_of(definition, request.node, self._scopes.context.sources),
            code_of(definition.func),
            guarded=self._scopes.context.current.guarded,
            roots=lambda: [*internals.fixture_holdings(definition), *(vars(test_class).values() if test_class else ())],
        )
        if failed := self._live.get(definition):  # a rerun sets it up again, with no teardown in between
            self._scopes.move(list(failed.scope.tracked), failed.scope, scope)
        fixture = self._live[definition] = WiderFixture(definition, scope)
        try:
            with self._running(fixture):
                yield
        finally:
            self._scopes.add_fixture(scope)

    @contextlib.contextmanager
    def _running(self, fixture: WiderFixture) -> Iterator[None]:
        try:
            with self._scopes.running(fixture.scope):
                yield
        except BaseException:
            fixture.failed = True
            self._scopes.context.note_error()
            raise

    def used_by(self, item: pytest.Item, marks: MarkOptions) -> None:
        used = internals.fixtures_used(item) if self._live else ()
        for fixture in self._live.values():
            if fixture.definition.argname in used:
                fixture.scope.guarded = True
                fixture.marks = _together(fixture.marks or marks, marks)

    def _wrap_finish(self, finish: Call) -> Call:
        def wrapper(definition: Any, *args: Any, **kwargs: Any) -> None:
            fixture = self._live.get(definition)
            if fixture is None or not self._scopes.context.patches.active:
                finish(definition, *args, **kwargs)
                return
            self._before_teardown()
            del self._live[definition]
            try:
                with self._running(fixture):
                    finish(definition, *args, **kwargs)
            finally:
                self._scopes.fixtures.remove(fixture.scope)
                self._after_teardown(fixture)

        return wrapper


def _together(first: MarkOptions, second: MarkOptions) -> MarkOptions:
    if first == second:
        return second
    graces = [grace for grace in (first.grace, second.grace) if grace is not None]
    return first._replace(allow=tuple(dict.fromkeys(first.allow + second.allow)), grace=max(graces, default=None))
