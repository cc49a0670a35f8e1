"""A test that pytest-forked runs. The guard that its fork inherits is inactive, so the fork starts one of its own."""

from collections.abc import Callable, Mapping

import pytest

from pytest_torchguard.blame.options import CheckOptions, RunnerReferences
from pytest_torchguard.plugin.guard import Guard, RunningTest
from pytest_torchguard.plugin.internals import let_reports_leave_the_fork
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.unmocked import unmocked


class ForkedTests:
    def __init__(self, marks: Mapping[pytest.Item, MarkOptions], restart_guard: Callable[[], Guard | None]) -> None:
        self._marks = marks
        self._restart_guard = restart_guard
        self._pid = unmocked.getpid()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if unmocked.getpid() != self._pid and item in self._marks:
            let_reports_leave_the_fork(Patches(Faults()))  # it must last until the fork ends
            if guard := self._restart_guard():
                guard.pytest_runtest_setup(item)  # it was registered too late for this call


class ForkedGuard(Guard):
    """Its process ends with the test, and takes most resources with it."""

    def _options_at_end(self, marks: MarkOptions, runner: RunnerReferences) -> CheckOptions:
        return super()._options_at_end(marks, runner)._replace(what_counts=lambda item: item.after_exit())

    def _finish_test(self, test: RunningTest, teardown: pytest.TestReport) -> None:
        super()._finish_test(test, teardown)
        self.scopes.stop()  # the fork ends by `os._exit`, without pytest's clean-up
