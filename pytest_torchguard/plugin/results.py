"""Gathering what the tests' processes found, in the process that reports: the only one, or xdist's controller."""

from __future__ import annotations

import base64
import contextlib
import pickle
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, NamedTuple

import pytest

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import read_environment
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.progress import causes_so_far
from pytest_torchguard.model import CaseResult, Coverage, Fault, Finding, Level, Run, Sample, case_key, under_rules
from pytest_torchguard.plugin.configuration import expects_guarded_tests
from pytest_torchguard.plugin.startup import runs_tests
from pytest_torchguard.plugin.watching import WatcherLink
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import BASELINE
from pytest_torchguard.policy.verdict import why_it_fails
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.message import titled_messages
from pytest_torchguard.report.summary import closing_lines, fault_lines, summary
from pytest_torchguard.system.backend import open_backend
from pytest_torchguard.system.faults import Faults

_RAN_TO_ITS_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
#: The watcher judges the entries for `exit`.
_JUDGED_HERE = KINDS.keys() - {"exit"}


class Payload(NamedTuple):
    """It travels on each test's teardown report."""

    result: CaseResult
    findings: list[Finding]
    faults: dict[str, Fault]
    #: For the HTML report's timeline.
    levels: dict[str, Level] | None


class SessionPayload(NamedTuple):
    """Sent at the end, with what no test's report has carried."""

    findings: list[Finding]
    faults: dict[str, Fault]
    unchecked: set[str]
    memory: list[Cause]
    coverage: Coverage | None = None


#: Nearly every test has this one, so it is not pickled.
_CLEAN, _CLEAN_TEXT = Payload("passed", [], {}, None), "clean"
_UNGUARDED = _CLEAN._replace(result="unguarded")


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
        self._results: dict[str, CaseResult] = {}
        #: What each process that ran tests has collected.
        self._collected: list[Coverage] = []
        #: For each finding's identity, the checks that have found it.
        self._checks: dict[tuple[object, ...], set[object]] = {}
        self._memory: list[Cause] = []
        self._interrupted = self._loop_ended = False
        self._last_finished = ""
        self._run = Run(faults=self._faults, began=time.time())
        write_reports(self._run, self._settings, final=False)  # not even a crash may leave the previous run's reports

    def _add_findings(self, findings: list[Finding]) -> list[Finding]:
        """Returns those that are new. Reruns and other workers may send the same leak again."""
        run = self._run
        unheard = [finding for finding in findings if finding.check not in self._checks.get(finding.identity, ())]
        new = [finding for finding in unheard if finding.identity not in self._checks]
        run.repeats += [each for each in unheard if each.identity in self._checks and each.severity != "note"]
        for finding in new:
            # A leak of a failed try only warned, until the rerun passed.
            if finding.severity == "fail" and (warned := replace(finding, severity="warn").identity) in self._checks:
                run.repeats += [each for each in run.findings if each.failed_anyway and each.identity == warned]
                run.findings = [each for each in run.findings if not (each.failed_anyway and each.identity == warned)]
            run.add(finding)
            self._watcher.send_finding(finding)
        for finding in unheard:
            self._checks.setdefault(finding.identity, set()).add(finding.check)
        return new

    def _add_session(self, payload: SessionPayload) -> None:
        self._faults.update(payload.faults)
        self._run.unshown += filter(self._policy.fails, self._add_findings(payload.findings))
        self._run.unchecked |= payload.unchecked
        self._memory += payload.memory
        self._collected += [payload.coverage] if payload.coverage else []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        result = yield
        self._loop_ended = True
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown":
            return
        self._last_finished = report.nodeid
        encoded = vars(report).pop("torchguard", None)
        payload: Payload = decode(encoded) if encoded else _UNGUARDED
        if self._results.get(report.nodeid) != "passed":  # one try that passes is enough
            self._results[report.nodeid] = payload.result
        if payload.result != "unguarded":
            self._watcher.guarded_test_ran()
        if payload is _CLEAN or payload is _UNGUARDED:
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
        run.guarded = sum(result != "unguarded" for result in self._results.values())
        ended_well = session.exitstatus in _RAN_TO_ITS_END and not (self._interrupted or run.crashed_workers)
        run.complete = ended_well and self._ran_every_test(session)
        with self._faults.contained(BASELINE):
            self._add_coverage()
            if run.guarded and self._policy.baseline:
                from pytest_torchguard.report.ranks import review_with_ranks

                run.baseline = review_with_ranks(run, self._policy, _JUDGED_HERE)
        write_reports(run, settings, final=not self._watcher.will_write_reports)
        try:
            self._watcher.send_run(run)
        except Exception as error:
            self._faults.record("exit", error)
            write_reports(run, settings, final=self._watcher.will_write_reports)  # the watcher can't finish them now
        if session.exitstatus == pytest.ExitCode.OK and why_it_fails(run, settings):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _add_coverage(self) -> None:
        if not self._collected:
            return
        from pytest_torchguard.policy.coverage import combined, combined_results

        self._run.coverage = coverage = combined([*self._collected, Coverage(self._results)])
        read_environment()  # a conftest may have set a secret that is in a parameter id
        coverage.tests = combined_results((case_key(test), result) for test, result in coverage.tests.items())
        coverage.kinds = set() if self._faults else _JUDGED_HERE - self._settings.off  # what is off finds nothing
        if self._policy.baseline:
            from pytest_torchguard.policy.deleted import deleted_names

            coverage.deleted = deleted_names(self._policy.baseline.entries, coverage, self._settings.root)

    def _add_memory(self) -> None:
        """Last of all, because one cause may add up over xdist's workers."""
        if self._run.crashed_workers and self._watcher.mailbox:
            self._memory += causes_so_far(self._watcher.mailbox)
        if self._memory:
            from pytest_torchguard.memory.notes import to_notes

            ruled = [under_rules(note, self._settings.rules()) for note in to_notes(self._memory, self._settings)]
            self._run.unshown += filter(self._policy.fails, self._add_findings(self._policy.conclude(ruled)))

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
                lines += [*titled_messages(run.unshown, self._settings), *summary(run, self._settings)]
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

    @pytest.hookimpl(tryfirst=True)
    def pytest_unconfigure(self) -> None:
        """After pytest's last line. If there is a watcher, the last line is that process's."""
        if not self._watcher.mailbox and (terminal := self._config.pluginmanager.get_plugin("terminalreporter")):
            for line in closing_lines(self._run, self._settings):
                terminal.write_line(line)
