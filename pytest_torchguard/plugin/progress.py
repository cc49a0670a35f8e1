"""Telling the watcher how far each test has come, so that it can report on a process that is killed."""

import pytest

from pytest_torchguard.model import TestOutcome, TestRecord, error_line
from pytest_torchguard.system.log import Mailbox

#: If a test's phases end differently, the outcome that is later in this list counts.
_OUTCOMES: list[TestOutcome] = ["running", "skipped", "passed", "error", "failed"]


class ProgressLog:
    """Posts a record when each test starts, and when it has finished."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._log = mailbox.log("tests")
        self._log.keep_open()
        self._running: dict[str, TestRecord] = {}
        self._guarded = False

    def guarded_test_ran(self) -> None:
        """The test whose teardown is being reported was guarded."""
        self._guarded = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running[nodeid] = record = TestRecord(nodeid)
        self._post(record)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = self._running.get(report.nodeid) or TestRecord(report.nodeid)
        record.seconds += report.duration
        if report.when == "setup" and report.outcome == "passed":
            return
        outcome = _outcome(report)
        if _OUTCOMES.index(outcome) > _OUTCOMES.index(record.outcome):
            record.outcome = outcome
            if not report.passed:
                record.reason, record.text = reason_and_text(report)
                record.failed_at = _failed_at(report)
        if report.when not in ("setup", "call"):  # the teardown, or xdist's report of a worker that crashed
            self._running.pop(report.nodeid, None)
            record.guarded, self._guarded = self._guarded, False
            if record.outcome == "running":  # --setup-only
                record.outcome = "passed"
            self._post(record)

    def _post(self, record: TestRecord) -> None:
        # Not the record itself: to pickle a class takes an import, and a test may have emptied `sys.modules`.
        try:
            self._log.append(tuple(vars(record).values()))
        except OSError:
            pass  # the disk is full


def _outcome(report: pytest.TestReport) -> TestOutcome:
    """What this phase says about its test."""
    in_fixture = report.when in ("setup", "teardown")
    if report.failed:
        return "error" if in_fixture else "failed"
    if report.skipped:
        return "skipped"
    return "passed" if report.passed and not in_fixture else "running"


def _failed_at(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return f"{crash.path}:{crash.lineno}" if crash else ""


def reason_and_text(report: pytest.TestReport | pytest.CollectReport) -> tuple[str, str]:
    """Why it failed or was skipped, in one line and in full."""
    if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        return error_line(report.longrepr[2]), report.longrepr[2]
    text = report.longreprtext
    if report.when == "collect":
        return error_line(text), text
    crash = getattr(report.longrepr, "reprcrash", None)
    first_line = (crash.message if crash else text).strip().partition("\n")[0]
    return error_line(first_line), text
