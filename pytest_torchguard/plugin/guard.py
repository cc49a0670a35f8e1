"""The hooks around each test, in the process that runs it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.model import Finding, Owner, Plain, to_plain
from pytest_torchguard.plugin.fixtures import WiderFixtures
from pytest_torchguard.plugin.internals import ReportGate, let_capture_bypass, watch_error_catchers
from pytest_torchguard.plugin.judge import Judge
from pytest_torchguard.plugin.marks import guarding_of, names_leak_guard
from pytest_torchguard.plugin.reports import Verdicts, add_explanation
from pytest_torchguard.policy.errors import BadInput
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.trackers.base import Suspect
from pytest_torchguard.trackers.births import Tenure
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True

_INTERRUPTS = (KeyboardInterrupt, pytest.exit.Exception)


class Case:
    """One run of one test."""

    failed = raised = tearing_down = judged = False
    #: What function fixtures had made when the test's body began. Kept for `leak_guard` only.
    from_setup: frozenset[Suspect] = frozenset()

    def __init__(self, item: pytest.Item, guarding: MarkOptions | None) -> None:
        self.item = item
        self.marks = len(item.own_markers)
        self.tenure = Tenure(Owner("test", item.nodeid))
        self.findings: list[Finding] = []
        #: Findings that `leak_guard` has already failed the test with.
        self.raised_findings: list[Finding] = []
        self.guard(guarding)

    def guard(self, guarding: MarkOptions | None) -> None:
        self.guarding = guarding
        self.tenure.guarded = guarding is not None
        self.tenure.cpu_only = guarding is not None and guarding.cpu_only


class Guard:
    def __init__(self, config: pytest.Config, policy: Policy, faults: Faults, reaper: int | None) -> None:
        self._settings = settings = policy.settings
        self._scene = Scene(str(config.rootpath), faults, settings.off, reaper)
        self._scene.intercept_errors = not settings.report_only
        config.add_cleanup(self._scene.cleanups.close)
        self.ledger = Ledger(self._scene)
        let_capture_bypass(self._scene.patches)
        watch_error_catchers(self._scene.patches, self._scene.error_hook_replaced)
        self.judge = Judge(self.ledger, policy)
        self._fixtures = WiderFixtures(self.judge, self._before_wider_teardown)
        self._gate = ReportGate(config)
        self._verdicts = Verdicts(policy, self._scene.faults)
        config.pluginmanager.register(self.judge.timeouts)
        self.case: Case | None = None
        #: The guarded tests that were collected.
        self.guarded: dict[pytest.Item, MarkOptions] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.File):
            return (yield)
        tenure = Tenure(Owner("collection", collector.nodeid))
        try:
            with self.ledger.running(tenure):
                return (yield)
        finally:
            self.ledger.close(tenure)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.case is not None:  # its protocol was cut short
            self._abandon(self.case)
        self.case = case = Case(item, self.guarded.get(item))
        if self._scene.patches.active:
            self.ledger.enter(case.tenure)
        elif case.guarding:
            case.guard(None)
            self._scene.faults["forked tests"] = "a test that runs in a forked process can't be guarded"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        node = request.node
        # Each parameter of a test comes here, and `isinstance` is slow for an abstract class.
        if (self.case and node is self.case.item) or isinstance(node, pytest.Item) or not self._scene.patches.active:
            return (yield)
        with self._fixtures.setting_up(fixturedef, request):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        case = self.case
        if case is None:
            return (yield)
        case.tearing_down = True
        try:
            result = yield
        except _INTERRUPTS:
            raise
        except BaseException:
            case.raised = True
            self._judge(case)
            raise
        self._judge(case)
        return result

    def _before_wider_teardown(self) -> pytest.Item | None:
        """The test is judged first, so that the last of a module gets the same verdict as the first."""
        if self.case is None or not self.case.tearing_down:
            return None
        self._judge(self.case)
        return self.case.item

    def _judge(self, case: Case) -> None:
        if case.judged or not self._scene.patches.active:
            return
        case.judged, item, tenure = True, case.item, case.tenure
        if len(item.own_markers) != case.marks:
            self._reread_marks(case)
        self._fixtures.used_by(item, case.guarding, raised=case.raised)
        if case.guarding and self.judge.is_suspicious(tenure):
            function, fixtures = getattr(item, "function", None), self._fixtures.names
            case.findings += self.judge.findings(tenure, case.guarding, function, item, fixtures, raised=case.raised)
        self.ledger.leave(tenure, polled=case.guarding is not None)
        self.ledger.close(tenure)

    def ask_for_guard(self) -> None:
        """The running test has asked for `leak_guard` by `getfixturevalue`."""
        if self.case and self.case.guarding is None:
            self.case.item.add_marker("torchguard")
            self._reread_marks(self.case)

    def _reread_marks(self, case: Case) -> None:
        """A fixture or the test itself has called `request.applymarker`."""
        try:
            case.guard(guarding_of(case.item, self._settings))
        except BadInput as error:
            self._scene.faults["a mark"] = str(error)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = self.case
        if case is None or case.item is not item:
            return report
        if call.excinfo is not None:
            case.raised = True
            self.judge.tracebacks.add(call.excinfo)
        if report.outcome == "failed":
            case.failed = True
            if call.excinfo is not None and self.guarded:
                add_explanation(report, self.judge.explanation(call.excinfo.value, report.capstderr))
        if call.when == "teardown":
            self._conclude(case, report)
        elif report.outcome == "skipped" or (call.when == "call" and report.outcome == "passed"):
            self._gate.hold(report)
        elif call.when == "setup" and names_leak_guard(item):
            self.ledger.poll()
            case.from_setup = frozenset(case.tenure.suspects)
        return report

    def _conclude(self, case: Case, teardown: pytest.TestReport) -> None:
        self._judge(case)
        self.case, held = None, self._gate.held
        news: Plain = {}
        if case.guarding:
            news["passed"] = not case.failed and held is not None and held.outcome == "passed"
        if case.findings or case.raised_findings or self._fixtures.findings or case.item in self._verdicts.earlier:
            of_fixtures, self._fixtures.findings = self._fixtures.findings, []
            findings = self._verdicts.apply(case.item, case.findings, of_fixtures, case.failed, held, teardown)
            news["findings"] = [to_plain(finding) for finding in (*case.raised_findings, *findings)]
        if self._settings.html:
            news["levels"] = self.ledger.levels()
        if self._scene.faults:
            news["faults"] = dict(self._scene.faults)
        if news:
            vars(teardown)["torchguard"] = news  # xdist carries a report's attributes to the controller
        self._gate.release()

    def _abandon(self, case: Case) -> None:
        self.case = None
        self._gate.release()
        self.ledger.leave(case.tenure)
        self.ledger.close(case.tenure)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._fixtures.interrupted = True
        if self.case is not None:
            self._abandon(self.case)

    def closing_news(self) -> Plain:
        """What no test's report has carried."""
        return {
            "findings": [to_plain(finding) for finding in self._fixtures.findings],
            "faults": dict(self._scene.faults),
            "fixtures": sorted(self._fixtures.judged),
        }
