"""Inside a replay: seeing what the culprits change, and which names the victims' code uses."""

import functools
import sys
from collections.abc import Callable, Generator, Iterator
from types import CodeType, FrameType
from typing import Any

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.kinds.state import changes_since
from pytest_torchguard.model import Owner
from pytest_torchguard.order.changes import EVERYWHERE, Change, Observations
from pytest_torchguard.order.observer import Observer, generators
from pytest_torchguard.order.values import setting_in_words, value_of
from pytest_torchguard.plugin.fixtures import owner_of
from pytest_torchguard.plugin.internals import cached_value, fixtures_used
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.tracking.tracked import next_moment

_CHECK = "the comparison"


class Observing:
    def __init__(
        self,
        config: pytest.Config,
        mailbox: Mailbox,
        observed: tuple[str, list[str]],
        scopes: Callable[[], Scopes | None],
    ) -> None:
        """`observed` is as in a `ReplayRequest`."""
        self._mailbox = mailbox
        self._first, self._victims = observed
        self._scopes = scopes
        self._sources = SourceFiles(str(config.rootpath))
        self._faults = Faults()
        self._patches = Patches(self._faults)
        self._files: set[str] = set()
        #: Only while the culprits run.
        self._observer: Observer | None = None
        self._began = 0
        self._fixtures: dict[Any, Owner] = {}
        self._literals: set[str] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File):
            return (yield)
        self._files.add(collector.nodeid)
        return (yield from self._as_a_culprit(collector.nodeid))

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside pytest-timeout's limit
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item.nodeid not in self._victims:
            return (yield from self._as_a_culprit(item.nodeid))
        with self._faults.contained(_CHECK):
            self._end(item)

        def post(names: set[str]) -> None:
            self._mailbox.post("uses", (item.nodeid, names))

        states = {step.name: value_of(generator) for step, generator in generators()}
        post(set(fixtures_used(item)))
        result = yield from self._tracing(post)
        post({step.name for step, generator in generators() if value_of(generator) != states.get(step.name)})
        return result

    def _as_a_culprit(self, name: str) -> Generator[None, Any, Any]:
        if name == self._first and not self._began:
            with self._faults.contained(_CHECK):
                self._began = next_moment()
                self._observer = Observer(self._sources, self._files)
                Imports(self._patches, self._faults).install(self._observer.import_begins)
        return (yield from self._tracing(self._literals.update)) if self._observer else (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        result = yield
        if self._observer and not isinstance(request.node, pytest.Item):
            with self._faults.contained(_CHECK):
                self._observer.add_fixture(fixturedef.argname, functools.partial(cached_value, fixturedef))
            owner = owner_of(fixturedef, request.node, self._sources)
            if not owner.name.startswith("site-packages/_pytest/"):
                self._fixtures[fixturedef] = owner
        return result

    def _end(self, victim: pytest.Item) -> None:
        observer, self._observer = self._observer, None
        if observer is None:
            return
        self._patches.undo()
        used = fixtures_used(victim)
        own = [each for each in self._fixtures if not (cached_value(each) and each.argname in used)]
        found = Observations(fixtures={each.argname: self._fixtures[each] for each in own})
        for changes in observer.changes(self._literals), self._in_the_state_table():
            with self._faults.contained(_CHECK):
                found.changes += changes
        found.fault = self._faults[_CHECK].message if _CHECK in self._faults else ""
        self._mailbox.post("observations", found)

    def _in_the_state_table(self) -> Iterator[Change]:
        if scopes := self._scopes():
            scopes.poll()
            for name, before, after in changes_since(self._began, scopes.known()):
                yield Change(name, setting_in_words(before, after), (name,), EVERYWHERE)

    def _tracing(self, found: Callable[[set[str]], None]) -> Generator[None, Any, Any]:
        """Around a hook. Each of the project's functions is told of when it is first called: the test may crash."""
        seen: set[CodeType] = set()

        def trace(frame: FrameType, event: str, argument: object) -> None:
            if (code := frame.f_code) not in seen:
                seen.add(code)
                if self._sources.code_origin(code.co_filename) is CodeOrigin.USER:
                    self._patches.observe(_CHECK, found, {*code.co_names, *code.co_freevars, *_strings(code.co_consts)})

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return (yield)
        finally:
            sys.settrace(before)


def _strings(constants: tuple[object, ...]) -> list[str]:
    nested = [each for value in constants if type(value) is tuple for each in _strings(value)]  # a dict's keys
    return [value for value in constants if type(value) is str] + nested
