"""Gathering what the tests' processes found, in the process that reports: the only one, or xdist's controller."""

from __future__ import annotations

import base64
import contextlib
import pickle
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.progress import causes_so_far
from pytest_torchguard.model import Fault, Finding, Level, Run, Sample, under_rules
from pytest_torchguard.plugin.configuration import expects_guarded_tests
from pytest_torchguard.plugin.startup import runs_tests
from pytest_torchguard.plugin.watching import WatcherLink
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import BASELINE
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.message import titled_messages
from pytest_torchguard.report.summary import fault_lines, summary
from pytest_torchguard.system.backend import open_backend
from pytest_torchguard.system.faults import Faults

if TYPE_CHECKING:
    from pytest_torchguard.policy.staleness import RunCoverage, Suite

_RAN_TO_ITS_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Payload(NamedTuple):
    """It travels on each test's teardown report."""

    guarded: bool
    #: Whether the test passed on its own account.
    passed: bool
    findings: list[Finding]
    faults: dict[str, Fault]
    #: For the HTML report's timeline.
    levels: dict[str, Level] | None


class SessionPayload(NamedTuple):
    """Sent at the end, with what no test's report has carried."""

    findings: list[Finding]
    faults: dict[str, Fault]
    fixtures_checked: set[str]
    unchecked: set[str]
    memory: list[Cause]
    suite: Suite | None = None


#: Nearly every test has this one, so it is not pickled.
_CLEAN, _CLEAN_TEXT = Payload(True, True, [], {}, None), "clean"


def encode(payload: Payload | SessionPayload) -> str:
    """As text, because xdist and other plugins serialise a report's attributes in ways that take only plain data."""
    return _CLEAN_TEXT if payload == _CLEAN else base64.b64encode(pickle.dumps(payload)).decode()


def decode(text: str) -> Any:
    return _CLEAN if text == _CLEAN_TEXT else pickle.loads(base64.b64decode(text))


class Results:
    def __init__(
        self, config: pytest.Config, policy: Policy, watcher: WatcherLink, own_payload: Callable[[], SessionPayload]
    ) -> None:
        self._config = config
        self._policy = policy
        self._settings = policy.settings
        self._watcher = watcher
        self._own_payload = own_payload
        self._faults = Faults()
        self._coverage: RunCoverage | None = None
        if policy.baseline:
            from pytest_torchguard.policy import staleness

            self._coverage = staleness.RunCoverage()
        self._guarded_tests: dict[str, None] = {}  # a large set takes four times the memory
        self._identities: set[tuple[object, ...]] = set()
        #: The failures that came too late for any test's report, as when -x ends the run inside a module.
        self._unshown: list[Finding] = []
        self._memory: list[Cause] = []
        self._interrupted = self._loop_ended = False
        self._last_finished = ""
        self._run = Run(faults=self._faults)
        write_reports(self._run, self._settings, final=False)  # not even a crash may leave the previous run's reports

    def _add_findings(self, findings: list[Finding]) -> list[Finding]:
        """Returns those that are new. Reruns and other workers may send the same leak again."""
        if self._coverage:
            self._coverage.findings += [finding for finding in findings if finding.severity != "note"]
        new = [finding for finding in findings if finding.identity not in self._identities]
        for finding in new:
            # A leak of a failed try only warned, until the rerun passed.
            if (
                finding.severity == "fail"
                and (warned := replace(finding, severity="warn").identity) in self._identities
            ):
                self._run.findings = [f for f in self._run.findings if not (f.failed_anyway and f.identity == warned)]
            self._identities.add(finding.identity)
            self._run.add(finding)
            self._watcher.send_finding(finding)
        return new

    def _add_session(self, payload: SessionPayload) -> None:
        self._faults.update(payload.faults)
        self._unshown += filter(self._policy.fails, self._add_findings(payload.findings))
        self._run.unchecked |= payload.unchecked
        self._memory += payload.memory
        if self._coverage:
            self._coverage.fixtures_checked |= payload.fixtures_checked
            self._coverage.suite = payload.suite or self._coverage.suite

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        result = yield
        self._loop_ended = True
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown":
            return
        self._last_finished = report.nodeid
        if not (encoded := vars(report).pop("torchguard", None)):
            return
        payload: Payload = decode(encoded)
        if payload.guarded:
            self._guarded_tests[report.nodeid] = None
            self._watcher.guarded_test_ran()
            if self._coverage and payload.passed:
                self._coverage.add_passed(report.nodeid)
        if payload is _CLEAN:
            return
        if payload.faults.keys() - self._faults.keys():
            self._faults.update(payload.faults)
            self._watcher.send_faults(self._faults)
        self._add_findings(payload.findings)
        if payload.levels is not None:
            identities = [finding.identity for finding in payload.findings]
            worker = getattr(report, "worker_id", "pytest")
            self._run.samples.append(Sample(worker, report.nodeid, payload.levels, identities))
            self._watcher.send_sample(self._run.samples[-1])

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        output = getattr(node, "workeroutput", {})
        if "torchguard_bad_input" in output and "usage_error" not in output:  # older xdist does not pass it on
            raise pytest.UsageError(output["torchguard_bad_input"])
        if "torchguard" in output:
            self._add_session(decode(output["torchguard"]))
        elif error:
            self._run.crashed_workers.append(node.gateway.id)

    def pytest_keyboard_interrupt(self) -> None:
        self._interrupted = True  # also by pytest.exit(), which may choose any status

    @pytest.hookimpl(wrapper=True, trylast=True)  # after the last teardown, before the terminal's summary
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            self._finish(session)

    def _finish(self, session: pytest.Session) -> None:
        run, settings = self._run, self._settings
        self._add_session(self._own_payload())
        with self._faults.contained("memory"):
            self._add_memory()
        run.guarded = len(self._guarded_tests)
        ended_well = session.exitstatus in _RAN_TO_ITS_END and not (self._interrupted or run.crashed_workers)
        run.complete = ended_well and self._ran_every_test(session)
        if run.guarded and self._coverage:
            kinds = set(KINDS) - {"exit"} if not run.faults else ()  # a check that is off finds nothing
            with self._faults.contained(BASELINE):
                run.stale, run.uncounted = self._coverage.reconcile(self._policy, kinds)
        write_reports(run, settings, final=not self._watcher.will_write_reports)
        try:
            self._watcher.send_run(run, self._coverage)
        except Exception as error:
            self._faults.record("exit", error)
            write_reports(run, settings, final=self._watcher.will_write_reports)  # the watcher can't finish them now
        fails = (settings.strict and bool(run.stale or run.faults)) or settings.update_failed(run.faults)
        if session.exitstatus == pytest.ExitCode.OK and (fails or any(map(self._policy.fails, run.findings))):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _add_memory(self) -> None:
        """Last of all, because one cause may add up over xdist's workers."""
        if self._run.crashed_workers and self._watcher.mailbox:
            self._memory += causes_so_far(self._watcher.mailbox)
        if self._memory:
            from pytest_torchguard.memory.notes import to_notes

            ruled = [under_rules(note, self._settings.rules()) for note in to_notes(self._memory, self._settings)]
            self._unshown += filter(self._policy.fails, self._add_findings(self._policy.conclude(ruled)))

    def _ran_every_test(self, session: pytest.Session) -> bool:
        if self._config.getoption("setuponly", False):
            return False
        # Under `-x` a failure breaks the loop off, also if it is the last test's.
        return self._loop_ended or any(item.nodeid == self._last_finished for item in session.items[-1:])

    def _annotations(self) -> list[str]:
        from pytest_torchguard.report.github import annotation_lines

        return list(annotation_lines(self._run.findings, self._settings))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        run, lines = self._run, []
        if not run.guarded:
            lines = list(fault_lines(run.faults, self._settings))
            if expects_guarded_tests(self._config, self._settings) and runs_tests(self._config.option):
                advice = "" if self._settings.guard_all else " Pass --torchguard, or mark tests with @torchguard."
                lines.append(f"torchguard: no test was guarded.{advice}")
        else:
            terminalreporter.write_sep("=", "torchguard")
            with self._faults.contained("the summary"):
                lines += [*titled_messages(self._unshown, self._settings), *summary(run, self._settings)]
            with self._faults.contained("annotations"):
                lines += self._annotations() if run.findings else ()
            lines += fault_lines(run.faults, self._settings)
            with self._faults.contained("the summary"), contextlib.closing(open_backend()) as backend:
                if backend.blind_spots:
                    lines.append(f"torchguard: psutil back end, which does not see {backend.blind_spots}")
            if self._watcher.unwatched:
                lines.append(f"torchguard: interpreter exit was not watched: {self._watcher.unwatched}")
        for line in lines:
            terminalreporter.write_line(line)
