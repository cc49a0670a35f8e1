"""Starting the parts that this process needs: the trackers, the guard, the results and the link to a watcher."""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.model import Owner
from pytest_torchguard.plugin.configuration import read_settings, temporary_folders
from pytest_torchguard.plugin.forked import ForkedGuard, ForkedTests
from pytest_torchguard.plugin.guard import Guard
from pytest_torchguard.plugin.marks import read_marks
from pytest_torchguard.plugin.memory import MEMORY, MemoryWatch
from pytest_torchguard.plugin.path_flags import check_path_flags
from pytest_torchguard.plugin.results import Results, SessionPayload, encode
from pytest_torchguard.plugin.startup import Start, runs_tests
from pytest_torchguard.plugin.states import check_state_rules, project_states, watch_states
from pytest_torchguard.plugin.watching import WatcherLink
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.tracking.context import TrackingOptions
from pytest_torchguard.tracking.tracked import OwnerScope

_GUARD = "the guard"


@contextlib.contextmanager
def _as_usage_error(config: pytest.Config) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        getattr(config, "workeroutput", {})["torchguard_bad_input"] = str(error)
        raise pytest.UsageError(str(error)) from None


class Activation:
    def __init__(
        self, config: pytest.Config, start: Start | None, environ: Mapping[str, str], loaded_late: bool
    ) -> None:
        """`start` is None if nothing showed early on that this run would guard a test. The others are for that case."""
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        with _as_usage_error(config):
            self._settings = read_settings(config, config.option)
            check_path_flags(config)
            if start and start.replaying:
                from pytest_torchguard.plugin.replaying import settings_for_replay

                self._settings = settings_for_replay(self._settings)
            self._policy = Policy(self._settings)
        self._faults = Faults()
        self._faults.ends_the_run += (pytest.exit.Exception,)
        #: These two start only if this process runs tests that may be guarded.
        self._scopes: Scopes | None = None
        self.guard: Guard | None = None
        self._marks: dict[pytest.Item, MarkOptions] = {}
        self._collected = None
        if self._settings.baseline or self._settings.json:
            from pytest_torchguard.plugin.collected import CollectedTests

            self._collected = CollectedTests(config)
        self.starting_over = None
        if start is None:
            from pytest_torchguard.plugin.starting_over import late_start

            start, self.starting_over = late_start(config, self._settings, environ, loaded_late)
        self.watcher = WatcherLink(config, self._settings, self._faults, start.mailbox, start.unwatched)

        reports_here = not (start.replaying or self._is_worker)
        results = Results(config, self._policy, self.watcher, self._session_payload) if reports_here else None
        for plugin in filter(None, (self, results, self.watcher, self._collected, self.starting_over)):
            config.pluginmanager.register(plugin)
        if start.replaying and start.mailbox and (request := start.mailbox.last("request")).traced:
            from pytest_torchguard.plugin.observing import Observing

            config.pluginmanager.register(Observing(config, start.mailbox, request, lambda: self._scopes))

    @property
    def has_marks(self) -> bool:
        """Whether any were expected, or known after collection."""
        return bool(self.guard or self._marks)

    def start_tracking(self) -> None:
        """The earlier the better: it must see what test modules create as they are imported."""
        if self._scopes is None and _GUARD not in self._faults:
            settings = self._settings
            options = TrackingOptions(
                str(settings.root),
                settings.off,
                self.watcher.pid,
                not settings.report_only,
                settings.cleanup,
                size_threshold=int(settings.size_threshold * 2**20),
                runner_folders=temporary_folders(self._config),
            )
            with self._faults.contained(_GUARD):
                self._scopes = Scopes(options, self._faults)
                self._config.add_cleanup(self._scopes.stop)
                self.watcher.gather_evidence(self._scopes)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if self._scopes is None or not isinstance(collector, pytest.File):
            return (yield)
        scope = OwnerScope(Owner("collection", collector.nodeid))
        try:
            with self._scopes.running(scope):
                return (yield)
        finally:
            self._scopes.close(scope)

    def start_guard(self, items: list[pytest.Item], *, marks_may_follow: bool) -> None:
        """After collection, so that the guard's hooks are registered last and wrap those of every conftest."""
        with _as_usage_error(self._config):
            self._marks.update((item, marks) for item in items if (marks := read_marks(item, self._settings)))
            states = project_states(self._config)
            in_marks = (rule for marks in self._marks.values() for rule in marks.allow)
            settings = self._settings
            check_state_rules(self._config, [*settings.allow, *settings.warn, *settings.fail, *in_marks], states)
            if settings.bisect_test:
                from pytest_torchguard.plugin.order import check_named_test

                check_named_test(settings, items)
        if self._marks and runs_tests(self._config.option):
            if self.starting_over:
                self.starting_over.end_session()
            self.start_tracking()
        if self._scopes and not (self._marks or marks_may_follow):
            self._scopes.stop()  # it was started on a wrong guess
        elif self._scopes and self.guard is None:
            with self._faults.contained(_GUARD):
                self._scopes.begin_tests()
                self.guard = Guard(self._config, self._policy, self._scopes, self._marks, self.watcher.mailbox)
                watch_states(self._scopes, states)
                self._watch_memory(self.guard, items)
                self._config.pluginmanager.register(self.guard)
                self.watcher.set_guarded_tests(self._marks)
                self._config.pluginmanager.register(ForkedTests(self._marks, self._restart_guard))

    def _watch_memory(self, guard: Guard, items: list[pytest.Item]) -> None:
        if MEMORY not in guard.scopes.trackers:
            return
        with self._faults.contained(MEMORY):
            watch = MemoryWatch
            if any(rule.kind in (MEMORY, "*") for rule in self._settings.fail):
                from pytest_torchguard.plugin.memory_rules import EnforcedMemory

                watch = EnforcedMemory
            guard.memory = watch(
                self._config, self._settings, items, guard.scopes, guard.tracebacks, self.watcher.mailbox
            )
            self._config.pluginmanager.register(guard.memory)

    def _restart_guard(self) -> Guard | None:
        """In a fork that runs one test."""
        if self._scopes and self.guard:
            with self._faults.contained(_GUARD):
                inherited = self.guard
                scopes = Scopes(self._scopes.context.options, Faults())
                self.guard = ForkedGuard(self._config, self._policy, scopes, self._marks, self.watcher.mailbox)
                self._config.pluginmanager.unregister(inherited)
                self._config.pluginmanager.register(self.guard)
                return self.guard
        return None

    def _session_payload(self) -> SessionPayload:
        payload = self.guard.session_payload() if self.guard else SessionPayload([], dict(self._faults), set(), [])
        fixtures = self.guard.fixtures_checked if self.guard else set()
        return payload._replace(coverage=self._collected.coverage(fixtures) if self._collected else None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        result = yield
        if self._is_worker:
            vars(self._config)["workeroutput"]["torchguard"] = encode(self._session_payload())
        return result
