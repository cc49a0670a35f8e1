"""Gathering what the tests' processes found, in the process that reports: the only one, or xdist's controller."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchguard.model import KINDS, Plain, Run, Sample, from_plain
from pytest_torchguard.plugin.options import flags_given
from pytest_torchguard.plugin.watching import WatcherLink
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.summary import fault_lines, summary
from pytest_torchguard.system.faults import Faults

if TYPE_CHECKING:
    from pytest_torchguard.policy.staleness import RunCoverage

_RAN_TO_ITS_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Results:
    def __init__(self, config: pytest.Config, policy: Policy, watcher: WatcherLink) -> None:
        self._config = config
        self._policy = policy
        self._settings = policy.settings
        self._watcher = watcher
        self._faults = Faults()
        self._coverage: RunCoverage | None = None
        if policy.baseline:
            from pytest_torchguard.policy import staleness

            self._coverage = staleness.RunCoverage()
        self._guarded: dict[str, None] = {}  # a large set takes four times the memory
        self._numbers: dict[tuple[object, ...], int] = {}
        self.run = Run(faults=self._faults)
        self.local_news: Callable[[], Plain] = dict
        write_reports(self.run, self._settings)  # so that not even a crash leaves the last run's

    def _take(self, news: Plain) -> list[int]:
        """Returns the places of its findings in the run's list."""
        self._faults.update(news.get("faults", ()))
        # Each rerun and each worker may tell of the same leak.
        known, numbers = self._numbers, {}
        findings = [from_plain(plain) for plain in news.get("findings", ())]
        for finding in [finding for finding in findings if finding.identity not in known]:
            numbers[finding.identity] = len(self.run.findings)
            self.run.findings.append(finding)
            self._watcher.send_finding(finding)
        known.update(numbers)
        return [known[finding.identity] for finding in findings]

    def _take_closing(self, news: Plain) -> None:
        self._take(news)
        if self._coverage:
            self._coverage.add_closing_news(news)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown" or not (news := vars(report).pop("torchguard", None)):
            return
        nodeid = report.nodeid
        if "passed" in news:
            self._guarded[nodeid] = None
            self._watcher.guarded_test_ran()
            if self._coverage and news["passed"]:
                self._coverage.add_passed(nodeid)
            if len(news) == 1:
                return
        numbers = self._take(news)
        if "levels" in news:
            self.run.samples.append(Sample(getattr(report, "worker_id", "pytest"), nodeid, news["levels"], numbers))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        if "torchguard_bad_input" in output and "usage_error" not in output:  # older xdist does not pass it on
            raise pytest.UsageError(output["torchguard_bad_input"])
        self._take_closing(output.get("torchguard", {}))

    @pytest.hookimpl(wrapper=True, trylast=True)  # after the last teardown, before the terminal's summary
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            self._finish(session)

    def _finish(self, session: pytest.Session) -> None:
        run, settings = self.run, self._settings
        self._take_closing(self.local_news())
        run.guarded, run.complete = len(self._guarded), session.exitstatus in _RAN_TO_ITS_END
        if run.guarded and self._coverage:
            kinds = set(KINDS) - {"exit"} if not run.faults else ()  # a check that is off finds nothing
            with self._faults.contained("the baseline"):
                run.stale = self._coverage.reconcile(self._policy, run.findings, kinds)
        write_reports(run, settings)
        strict = settings.strict and bool(run.stale or run.faults)
        if session.exitstatus == pytest.ExitCode.OK and (strict or any(map(self._policy.fails, run.findings))):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        with self._faults.contained("exit"):
            self._watcher.send_run(run, self._coverage)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        run, lines = self.run, []
        if not run.guarded:
            lines = list(fault_lines(run.faults))
            if flags_given(self._config.option) and not self._config.getoption("collectonly"):
                lines.append("torchguard: no test was guarded. Pass --torchguard, or mark tests with @torchguard.")
        else:
            terminalreporter.write_sep("=", "torchguard")
            with self._faults.contained("the summary"):
                lines += summary(run, self._settings)
            with self._faults.contained("annotations"):
                lines += annotation_lines(run.findings, self._settings)
            lines += fault_lines(run.faults)
            if self._watcher.unwatched:
                lines.append(f"torchguard: interpreter exit was not watched: {self._watcher.unwatched}")
        for line in lines:
            terminalreporter.write_line(line)
