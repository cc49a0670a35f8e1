"""The hooks around each test, in the process that runs it. They connect pytest to the engine.

A test's scope runs from its set-up to the end of its teardown. It is checked when its teardown report has been made,
because only then are other plugins done with its fixture values. So are the wider fixtures that were torn down with it.
Until then a `ReportGate` holds back the test's passed report, so that a leak can still turn it into a failure.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchguard.blame.options import CheckOptions, RunnerReferences
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import CaseResult, Fault, Finding, Level, Owner
from pytest_torchguard.plugin.checks import Checks
from pytest_torchguard.plugin.children import start_children
from pytest_torchguard.plugin.fixtures import WiderFixture, WiderFixtures, code_of
from pytest_torchguard.plugin.internals import ReportGate, watch_error_catchers, watch_expected_errors
from pytest_torchguard.plugin.marks import read_marks, uses_leak_guard
from pytest_torchguard.plugin.memory import MemoryWatch
from pytest_torchguard.plugin.references import PytestReferences, SubtestParameters, Tracebacks
from pytest_torchguard.plugin.reports import ReportWriter, add_explanation
from pytest_torchguard.plugin.results import Payload, SessionPayload, encode
from pytest_torchguard.plugin.stderr import share_stderr
from pytest_torchguard.plugin.stopping import LastTeardown
from pytest_torchguard.plugin.timeouts import Timeouts
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked

if TYPE_CHECKING:
    from pytest_torchguard.blame.findings import Reported

__tracebackhide__ = True


@dataclass(eq=False)
class RunningTest:
    """A test, from its set-up until its teardown has been reported."""

    item: pytest.Item
    scope: OwnerScope
    #: None if the test is not guarded.
    marks: MarkOptions | None
    #: How many marks it had when they were last read. More means that `request.applymarker` was called.
    mark_count: int
    #: Each counts also if it was only a subtest.
    failed: bool = False
    skipped: bool = False
    tearing_down: bool = False
    left_scope: bool = False
    #: The wider fixtures that were torn down after it, and wait for their check.
    finished_fixtures: list[WiderFixture] = field(default_factory=list)
    #: For `leak_guard`: what the function fixtures created, and what it has found.
    from_setup: frozenset[Tracked] = frozenset()
    found_inside: list[Reported] = field(default_factory=list)

    def set_marks(self, marks: MarkOptions | None) -> None:
        self.marks = marks
        self.scope.guarded = marks is not None
        self.scope.cpu_only = marks is not None and marks.cpu_only

    def result(self, held: pytest.TestReport | None) -> CaseResult:
        """On its own account, so before its leaks are written into the report that was held back."""
        if self.marks is None:
            return "unguarded"
        if self.failed:
            return "failed"
        return "passed" if not self.skipped and held is not None and held.outcome == "passed" else "skipped"


class Guard:
    def __init__(
        self,
        config: pytest.Config,
        policy: Policy,
        scopes: Scopes,
        marks: Mapping[pytest.Item, MarkOptions],
        watcher: Mailbox | None,
    ) -> None:
        """`marks` has the tests that are guarded. `watcher` is its mailbox, if the run has one."""
        self.policy = policy
        self.scopes = scopes
        self.test: RunningTest | None = None
        self._marks = marks
        self._patches = scopes.context.patches
        self._faults = scopes.context.faults
        self._fixtures = WiderFixtures(scopes, self._before_wider_teardown, self._after_wider_teardown)
        self.fixtures_checked: set[str] = set()
        #: The findings of wider fixtures that no report has carried yet.
        self._fixture_findings: list[Finding] = []
        #: Those of the latest test that left something, in case it is run again.
        self._failed_tries: list[OwnerScope] = []
        self._interrupted = False
        self.tracebacks = Tracebacks()
        #: None in a fork that runs one test, whose memory ends with it.
        self.memory: MemoryWatch | None = None

        self._gate = ReportGate(config)
        self._reports = ReportWriter(policy, self._faults)
        self._last_teardown = LastTeardown()
        self._subtests = SubtestParameters()
        if hasattr(config.hook, "pytest_timeout_set_timer"):
            scopes.context.clock = Timeouts()
            config.pluginmanager.register(scopes.context.clock)
        if self._subtests.are_kept():
            config.pluginmanager.register(self._subtests)
        self._checks = Checks(scopes, start_children(scopes, policy.settings, marks, self._test_with_children, watcher))
        share_stderr(config, scopes.context)
        watch_error_catchers(self._patches, scopes.context.error_hooks.reinstall)
        watch_expected_errors(self._patches, scopes.context.note_error)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._abandon_test()  # in case the previous one was cut short
        scope = OwnerScope(Owner("test", item.nodeid), code_of(getattr(item, "function", None)))
        self.test = RunningTest(item, scope, None, len(item.own_markers))
        if self._patches.active:
            self.test.set_marks(self._marks.get(item))
            self.scopes.enter(scope)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        if isinstance(request.node, pytest.Item) or not self._patches.active:
            return (yield)  # a function fixture is a part of its test
        with self._fixtures.setting_up(fixturedef, request):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        if (test := self.test) is None:
            return (yield)
        test.tearing_down = True
        try:
            return (yield)
        finally:
            self._leave_scope(test)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = self.test
        if test is None or test.item is not item:
            return report
        if call.excinfo is not None:
            self.scopes.context.note_error()
            self.tracebacks.add(call.excinfo)
        if report.outcome == "failed":
            test.failed = True
            if call.excinfo is not None and self._marks:
                settings = self.policy.settings
                is_searched = settings.bisect or settings.asks_about(item.nodeid)  # a guess gives way to the result
                lines = self._checks.explain(call.excinfo.value, report.capstderr, with_leads=not is_searched)
                add_explanation(report, lines)
        test.skipped |= report.outcome == "skipped"
        if call.when == "teardown":
            self._finish_test(test, report)
        elif test.tearing_down:
            pass  # a subtest in a fixture's teardown, which must not take the place of the test's own report
        elif report.outcome == "skipped" or (call.when == "call" and report.outcome == "passed"):
            self._reread_marks(test)
            if test.marks:
                self._gate.hold(report)
        elif call.when == "setup" and uses_leak_guard(item):
            self.scopes.poll()
            test.from_setup = frozenset(test.scope.tracked)
        return report

    def _finish_test(self, test: RunningTest, teardown: pytest.TestReport) -> None:
        """Check the test, write the verdict into its reports, and let them go out."""
        self._leave_scope(test)
        own: list[Finding] = []
        if marks := test.marks:
            options = functools.partial(self._options_for_test, test, marks)  # a clean test needs none
            test.found_inside += self.memory.check_test(test.scope.owner, marks, options) if self.memory else ()
            if test.found_inside or self._checks.is_needed(test.scope):
                own = self._checks.final(test.scope, options(), test.found_inside)
        self._checks.close(test.scope)
        raised, own = [each for each in own if each.raised], self._concluded(test, own)
        while test.finished_fixtures:
            self._check_fixture(test.finished_fixtures.pop(0), test)
        self.test, held = None, self._gate.held
        of_fixtures, self._fixture_findings = self._fixture_findings, []
        result = test.result(held)
        findings = self._reports.write(test.item, own + of_fixtures, test.failed, held, teardown)
        levels = self._levels() if self.policy.settings.html else None
        if test.marks or findings or self._faults or levels:
            payload = Payload(result, raised + findings, dict(self._faults), levels)
            vars(teardown)["torchguard"] = encode(payload)  # xdist carries a report's attributes to the controller
        self._gate.release()
        if any(map(self.policy.fails, findings)):
            self._last_teardown.finding_has_failed(test.item)

    def _concluded(self, test: RunningTest, own: list[Finding]) -> list[Finding]:
        """The test's findings that it has not raised, and unless it has failed, what is left of its failed tries."""
        if not (own or self._failed_tries):
            return []
        findings = self.policy.conclude([each for each in own if not each.raised], failed_anyway=test.failed)
        tries, self._failed_tries = [each for each in self._failed_tries if each.owner == test.scope.owner], []
        if test.failed:
            self._failed_tries = [*tries, test.scope]
        elif test.marks:
            for scope in tries:  # each by itself, because the baseline counts what one try leaves
                findings += self.policy.conclude(self._checks.again(scope, self._options_for_test(test, test.marks)))
        return findings

    def _levels(self) -> dict[str, Level]:
        """The live total of each kind that the timeline shows."""
        shown = {name: each for name, each in self.scopes.trackers.items() if KINDS[name].timeline_title}
        attempt = self._faults.attempt
        return {
            name: Level(attempt(name, 0, each.level), attempt(name, 0, each.reserved)) for name, each in shown.items()
        }

    def _leave_scope(self, test: RunningTest) -> None:
        if test.left_scope or not self._patches.active:
            return
        test.left_scope = True
        self._reread_marks(test)
        if test.marks:
            self._fixtures.used_by(test.item, test.marks)
        self.scopes.leave(test.scope)

    def _test_with_children(self) -> Owner | None:
        return self.test.scope.owner if self.test and self.test.marks and self.test.marks.children else None

    def options_inside_test(self, marks: MarkOptions) -> CheckOptions:
        grace = self.policy.settings.grace if marks.grace is None else marks.grace
        return CheckOptions(self.policy.settings.rules(marks.allow), grace)

    def _options_at_end(self, marks: MarkOptions, runner: RunnerReferences) -> CheckOptions:
        return self.options_inside_test(marks)._replace(runner=runner)

    def _options_for_test(self, test: RunningTest, marks: MarkOptions) -> CheckOptions:
        wider = [*self._fixtures.definitions(), *(fixture.definition for fixture in test.finished_fixtures)]
        return self._options_at_end(marks, PytestReferences(self.tracebacks, test.item, wider, self._subtests.values))

    def _options_for_fixture(self, fixture: WiderFixture, marks: MarkOptions, test: RunningTest | None) -> CheckOptions:
        item, waiting = (test.item, test.finished_fixtures) if test else (None, [])
        others = [*self._fixtures.definitions(), *(other.definition for other in waiting if other is not fixture)]
        return self._options_at_end(marks, PytestReferences(self.tracebacks, item, others, self._subtests.values))

    def _before_wider_teardown(self) -> None:
        """Check now, because a wider fixture's teardown may end the last test's leak by chance."""
        if (test := self.test) is None or not test.tearing_down:
            return
        self._leave_scope(test)
        if test.marks and self._checks.is_needed(test.scope):
            self._checks.early(test.scope, self._options_for_test(test, test.marks))
        for fixture in test.finished_fixtures:
            if fixture.marks:
                self._checks.early(fixture.scope, self._options_for_fixture(fixture, fixture.marks, test))

    def _after_wider_teardown(self, fixture: WiderFixture) -> None:
        if self.test and self.test.tearing_down:
            self.test.finished_fixtures.append(fixture)
        else:  # it gives way to its next parameter, or the session is ending
            self._check_fixture(fixture, None)

    def _check_fixture(self, fixture: WiderFixture, test: RunningTest | None) -> None:
        if fixture.marks and not self._interrupted:
            if self.memory:
                self.memory.guarded[fixture.scope.owner] = fixture.marks
            if not fixture.failed:
                self.fixtures_checked.add(fixture.scope.owner.name)
            if found := self._checks.final(fixture.scope, self._options_for_fixture(fixture, fixture.marks, test)):
                self._fixture_findings += self.policy.conclude(found, failed_anyway=fixture.failed)
        self._checks.close(fixture.scope)

    def guard_running_test(self) -> None:
        """The test has asked for `leak_guard` by `getfixturevalue`."""
        if self.test and self.test.marks is None:
            self.test.item.add_marker("torchguard")
            self._reread_marks(self.test)

    def _reread_marks(self, test: RunningTest) -> None:
        if len(test.item.own_markers) == test.mark_count or not self._patches.active:
            return
        test.mark_count = len(test.item.own_markers)
        try:
            test.set_marks(read_marks(test.item, self.policy.settings))
        except BadInput as error:
            self._faults["a mark"] = Fault(str(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._interrupted = True
        self._abandon_test()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        self.scopes.context.system.close()  # if a test has used up all descriptors, pytest needs ours for its reports
        return (yield)

    def _abandon_test(self) -> None:
        test, self.test = self.test, None
        if test:
            self._gate.release()
            self.scopes.leave(test.scope)
            for scope in test.scope, *(fixture.scope for fixture in test.finished_fixtures):
                self._checks.close(scope)

    def session_payload(self) -> SessionPayload:
        unchecked = self.scopes.context.unchecked
        memory = self.memory.causes() if self.memory else []
        return SessionPayload(self._fixture_findings, dict(self._faults), unchecked, memory)
