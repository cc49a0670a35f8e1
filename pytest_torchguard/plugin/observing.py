"""Inside a replay: seeing what the culprits change, and which names the victims' code uses."""

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.kinds.state import changes_since
from pytest_torchguard.model import Owner
from pytest_torchguard.order.changes import EVERYWHERE, Change, Observations
from pytest_torchguard.order.observer import Observer, generators
from pytest_torchguard.order.tracing import Tracer, traced_by
from pytest_torchguard.order.values import setting_in_words, value_of
from pytest_torchguard.plugin.fixtures import owner_of
from pytest_torchguard.plugin.internals import cached_value, fixtures_used
from pytest_torchguard.replay.requests import ReplayRequest
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.tracking.tracked import next_moment

_CHECK = "the comparison"


class Observing:
    def __init__(
        self,
        config: pytest.Config,
        mailbox: Mailbox,
        request: ReplayRequest,
        scopes: Callable[[], Scopes | None],
    ) -> None:
        self._mailbox = mailbox
        self._victims = request.traced
        compared: tuple[str | None, Collection[tuple[str, str]]] = request.compared or (None, ())
        self._first, self._reads = compared
        self._scopes = scopes
        self._sources = SourceFiles(str(config.rootpath))
        self._faults = Faults()
        self._patches = Patches(self._faults)
        self._files: set[str] = set()
        #: Whether the first culprit has come up, but none of its own code has run yet.
        self._is_due = False
        #: Only while the culprits run.
        self._observer: Observer | None = None
        self._began = 0
        self._literals: set[str] = set()
        self._tracer = Tracer(self._sources, self._patches, self._literals.update)
        #: The wider fixtures that the victim will have too, and those that are only the culprits'.
        self._shared: list[Any] = []
        self._fixtures: dict[str, Owner] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if isinstance(collector, pytest.File):
            self._files.add(collector.nodeid)
            self._is_due = collector.nodeid == self._first
            self._begin()
        with traced_by(self._tracer if self._observer else None):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._is_due = item.nodeid == self._first
        if item.nodeid not in self._victims:
            with traced_by(self._tracer if self._first else None):
                return (yield)

        def post(names: set[str]) -> None:
            self._mailbox.post("uses", (item.nodeid, names))

        post(set(fixtures_used(item)))
        states = {step.name: value_of(generator) for step, generator in generators()}
        with traced_by(Tracer(self._sources, self._patches, post, self._mailbox.log("reads").append)):
            result = yield
        post({step.name for step, generator in generators() if value_of(generator) != states.get(step.name)})
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        """What a fixture does that the victim has anyway is not the culprit's doing, so the comparison begins later."""
        victim = next((item for item in request.session.items if item.nodeid in self._victims), None)
        is_shared = victim and request.node in victim.listchain() and fixturedef.argname in fixtures_used(victim)
        if not is_shared:
            self._begin()
        result = yield
        if not isinstance(request.node, pytest.Item):
            owner = owner_of(fixturedef, request.node, self._sources)
            if is_shared:
                self._shared.append(fixturedef)
                self._add_fixtures([fixturedef])
            elif not owner.name.startswith("site-packages/_pytest/"):
                self._fixtures[fixturedef.argname] = owner
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._begin()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._first and item.nodeid == self._victims[0]:
            with self._aside():
                self._end()

    def _begin(self) -> None:
        if self._is_due and not self._began:
            with self._aside():
                if scopes := self._scopes():
                    scopes.poll()
                self._began = next_moment()
                self._observer = Observer(self._sources, self._files, self._reads)
                Imports(self._patches, self._faults).install(self._observer.import_begins)
            self._add_fixtures(self._shared)

    def _add_fixtures(self, definitions: list[Any]) -> None:
        for each in definitions:
            if self._observer:
                with self._aside():
                    self._observer.add_fixture(each.argname, functools.partial(cached_value, each))

    def _end(self) -> None:
        observer, self._observer = self._observer, None
        self._patches.undo()
        found = Observations(fixtures=self._fixtures)
        for changes in self._in_the_state_table(), observer.changes(self._literals) if observer else ():
            with self._faults.contained(_CHECK):
                found.changes += changes
        found.fault = "; ".join(fault.message for fault in self._faults.values())
        self._mailbox.post("observations", found)

    def _in_the_state_table(self) -> Iterator[Change]:
        if self._began and (scopes := self._scopes()):
            scopes.poll()
            for name, before, after in changes_since(self._began, scopes.known()):
                yield Change(name, setting_in_words(before, after), (name,), EVERYWHERE)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own work inside a test. It is not traced, is off pytest-timeout's clock, and fails nothing."""
        scopes = self._scopes()
        off_the_clock = scopes.context.clock.paused() if scopes else contextlib.nullcontext()
        with self._faults.contained(_CHECK), off_the_clock, traced_by(None):
            yield
