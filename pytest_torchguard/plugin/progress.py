"""Telling the watcher how far each test has come, so that it can report on a process that is killed."""

import pytest

from pytest_torchguard.masking import masked, read_environment
from pytest_torchguard.model import TestOutcome, TestRecord, error_line
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.unmocked import unmocked

#: If a test's phases end differently, the outcome that is later in this list counts.
_OUTCOMES: list[TestOutcome] = ["running", "skipped", "passed", "error", "failed"]
#: The attribute of a report that has `TestRecord.failure`, in a run that searches for what depends on order.
FAILURE = "torchguard_failure"


class ProgressLog:
    """Posts a record when each test starts, and when it has finished."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._log = mailbox.log("tests")
        self._log.keep_open()
        self._running: dict[str, tuple[TestRecord, float]] = {}
        self._guarded = False

    def running_test(self) -> tuple[TestRecord, float] | None:
        """And since when. Any thread may ask."""
        return next(reversed(list(self._running.values())), None)

    def guarded_test_ran(self) -> None:
        """The test whose teardown is being reported was guarded."""
        self._guarded = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        # Not the reports' durations: a test that leaves the clock frozen makes those years long.
        self._running[nodeid] = TestRecord(nodeid), unmocked.monotonic()
        self._post((nodeid,))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        nodeid, when = report.nodeid, report.when
        record, began = self._running.get(nodeid) or (TestRecord(nodeid), unmocked.monotonic())
        if report.outcome in ("failed", "skipped"):
            _note_why(record, report)
        elif (when, report.outcome) == ("call", "passed") and record.outcome in ("running", "skipped"):
            record.outcome = "passed"
        if when not in ("setup", "call"):  # the teardown, or xdist's report of a worker that crashed
            self._running.pop(nodeid, None)
            record.seconds = unmocked.monotonic() - began
            record.guarded, self._guarded = self._guarded, False
            if record.outcome == "running":  # --setup-only
                record.outcome = "passed"
            self._post(tuple(vars(record).values()))

    def _post(self, fields: tuple[object, ...]) -> None:
        # Not the record itself: to pickle a class takes an import, and a test may have emptied `sys.modules`.
        try:
            self._log.append(fields)
        except OSError:
            pass  # the disk is full


def _note_why(record: TestRecord, report: pytest.TestReport) -> None:
    """For a phase that has failed or was skipped."""
    failure: TestOutcome = "error" if report.when in ("setup", "teardown") else "failed"
    outcome = failure if report.failed else "skipped"
    if _OUTCOMES.index(outcome) > _OUTCOMES.index(record.outcome):
        crash = getattr(report.longrepr, "reprcrash", None)
        record.outcome, record.failed_at = outcome, f"{crash.path}:{crash.lineno}" if crash else ""
        record.reason, record.text = reason_and_text(report)
        if report.failed:  # the watcher may show it, and does not know the secrets that tests have set
            read_environment()
            record.text = masked(record.text)
    if report.failed and not record.failure:
        record.failure = getattr(report, FAILURE, failure)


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
