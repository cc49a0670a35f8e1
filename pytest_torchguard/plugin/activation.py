"""Starting the parts that this process needs: the guard, the results and the link to a watcher."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchguard.model import Plain
from pytest_torchguard.plugin import watching
from pytest_torchguard.plugin.configuration import read_settings
from pytest_torchguard.plugin.guard import Guard
from pytest_torchguard.plugin.internals import extend_worker_exit_time
from pytest_torchguard.plugin.marks import guarding_of
from pytest_torchguard.plugin.replaying import Replaying, settings_for_replay
from pytest_torchguard.plugin.results import Results
from pytest_torchguard.policy.errors import BadInput
from pytest_torchguard.policy.verdict import Policy
from pytest_torchguard.shutdown.clues import Clues
from pytest_torchguard.shutdown.leaving import take_leave
from pytest_torchguard.shutdown.records import Farewell, Folder
from pytest_torchguard.system.faults import Faults

if TYPE_CHECKING:
    from pytest_torchguard.plugin.census import Census

_SECONDS_TO_END_A_HANG = 15


@contextlib.contextmanager
def _as_usage_error(config: pytest.Config) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        getattr(config, "workeroutput", {})["torchguard_bad_input"] = str(error)
        raise pytest.UsageError(str(error)) from None


class Activation:
    def __init__(self, config: pytest.Config, folder: Folder | None, unwatched: str) -> None:
        self._config = config
        self._folder = folder
        self._order = folder.last("order") if folder else None
        self._is_worker = hasattr(config, "workerinput")
        with _as_usage_error(config):
            settings = read_settings(config, config.option)
            self.settings = settings_for_replay(settings) if self._order else settings
            self._policy = Policy(self.settings)
        self.guard: Guard | None = None
        self._faults = Faults()
        self._clues: Clues | None = None
        self._census: Census | None = None
        self._results: Results | None = None
        self._farewell: Farewell | None = None

        register = config.pluginmanager.register
        register(self)
        if self._order:
            register(Replaying(self._order))
        elif not self._is_worker:
            self._results = Results(config, self._policy, folder, unwatched)
            self._results.local_news = self._closing_news
            register(self._results)
            if folder:
                with contextlib.suppress(OSError):  # a full disk: the end of the run will tell
                    folder.post("brief", watching.brief_for(config, self.settings))
        if self.settings.baseline:
            from pytest_torchguard.plugin import census

            self._census = census.Census(config)
            register(self._census)

    def start_guard(self) -> None:
        if self.guard is None and not self._faults:
            with self._faults.contained("the guard"):
                self.guard = Guard(self._config, self._policy, self._faults, os.getppid() if self._folder else None)
                self._config.pluginmanager.register(self.guard)
                self._clues = Clues(self.guard.ledger) if self._folder else None

    def read_marks(self, items: list[pytest.Item]) -> None:
        with _as_usage_error(self._config):
            guarded = {item: guarding for item in items if (guarding := guarding_of(item, self.settings))}
        if guarded and watching.runs_tests(self._config.option):
            self.start_guard()
        if self.guard:
            self.guard.guarded = guarded

    def watch_workers(self, specs: Sequence[Any]) -> None:
        if self._folder and self._results:
            self._results.unwatched = watching.watch_workers(specs, self._folder)

    def _closing_news(self) -> Plain:
        if self.guard is None:
            return {"faults": dict(self._faults)}
        return {**self.guard.closing_news(), **(self._census.closing_news() if self._census else {})}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Any:
        any_guarded_ran = self._results is not None and self._results.any_guarded_ran
        if self._folder and any_guarded_ran:
            extend_worker_exit_time(self._config, self.settings.exit_timeout + _SECONDS_TO_END_A_HANG)
        result = yield
        if self._is_worker:
            vars(self._config)["workeroutput"]["torchguard"] = self._closing_news()
        # A worker can't know whether another has run a guarded test.
        if self._folder and (any_guarded_ran or self._order or (self.guard and self.guard.guarded and self._is_worker)):
            self._farewell = self._write_farewell(session)
        return result

    def _write_farewell(self, session: pytest.Session) -> Farewell:
        farewell = Farewell(0, self.settings.exit_timeout)
        if self.guard and self._clues:
            farewell.tests = self.guard.durations
            farewell.files = list(dict.fromkeys(item.nodeid.partition("::")[0] for item in session.items))
            for item, guarding in self.guard.guarded.items():
                if guarding.isolate and item.nodeid in farewell.tests:
                    farewell.isolated.append(item.nodeid)
                if rules := tuple(rule for rule in guarding.allow if rule.kind in ("exit", "*")):
                    farewell.allow[item.nodeid] = rules
            with self._faults.contained("exit"):
                self._clues.add_to(farewell)
        return farewell

    def take_leave(self, status: int) -> None:
        if self._folder and self._farewell:
            self._farewell.status = 0 if self._is_worker else status & 0xFF
            with contextlib.suppress(OSError):
                sys.stdout.flush()  # after `pytest | head` this fails, and pytest will choose another status
                take_leave(self._folder, self._farewell)
