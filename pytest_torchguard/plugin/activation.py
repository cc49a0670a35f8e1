"""Starting the parts that this process needs: the guard, the results and the link to a watcher."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchguard.model import Plain
from pytest_torchguard.plugin import watching
from pytest_torchguard.plugin.configuration import read_settings
from pytest_torchguard.plugin.guard import Guard
from pytest_torchguard.plugin.marks import guarding_of
from pytest_torchguard.plugin.replaying import settings_for_replay
from pytest_torchguard.plugin.results import Results
from pytest_torchguard.plugin.startup import Start
from pytest_torchguard.plugin.watching import WatcherLink
from pytest_torchguard.policy.errors import BadInput
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.system.faults import Faults

if TYPE_CHECKING:
    from pytest_torchguard.plugin.collected import CollectedTests


@contextlib.contextmanager
def _as_usage_error(config: pytest.Config) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        getattr(config, "workeroutput", {})["torchguard_bad_input"] = str(error)
        raise pytest.UsageError(str(error)) from None


class Activation:
    def __init__(self, config: pytest.Config, start: Start) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        with _as_usage_error(config):
            settings = read_settings(config, config.option)
            self.settings = settings_for_replay(settings) if start.replaying else settings
            self._policy = Policy(self.settings)
        self.guard: Guard | None = None
        self._faults = Faults()
        self._collected: CollectedTests | None = None
        self.watcher = WatcherLink(config, self.settings, self._faults, start.mailbox, start.unwatched)

        register = config.pluginmanager.register
        register(self)
        if not (start.replaying or self._is_worker):
            results = Results(config, self._policy, self.watcher)
            results.local_news = self._closing_news
            register(results)
        register(self.watcher)
        if self.settings.baseline:
            from pytest_torchguard.plugin import collected

            self._collected = collected.CollectedTests(config)
            register(self._collected)

    def start_guard(self) -> None:
        if self.guard is None and not self._faults:
            with self._faults.contained("the guard"):
                self.guard = Guard(self._config, self._policy, self._faults, self.watcher.pid)
                self._config.pluginmanager.register(self.guard)
                self.watcher.gather_evidence(self.guard.ledger)

    def read_marks(self, items: list[pytest.Item]) -> None:
        with _as_usage_error(self._config):
            guarded = {item: guarding for item in items if (guarding := guarding_of(item, self.settings))}
        if guarded and watching.runs_tests(self._config.option):
            self.start_guard()
        if self.guard:
            self.guard.guarded = guarded
            self.watcher.set_guarded_tests(guarded)

    def _closing_news(self) -> Plain:
        if self.guard is None:
            return {"faults": dict(self._faults)}
        return {**self.guard.closing_news(), **(self._collected.closing_news() if self._collected else {})}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Any:
        result = yield
        if self._is_worker:
            vars(self._config)["workeroutput"]["torchguard"] = self._closing_news()
        return result
