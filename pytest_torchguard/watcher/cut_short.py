"""Reporting on a run that pytest did not finish: it was killed, it crashed, or something called os._exit()."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_torchguard.exit.records import FinishedRun, when_it_ended
from pytest_torchguard.exit.symptoms import parse_dump
from pytest_torchguard.memory.notes import to_notes
from pytest_torchguard.memory.progress import causes_so_far, most_memory
from pytest_torchguard.model import (
    Coverage,
    Fault,
    JUnitFile,
    Run,
    TestRecord,
    case_key,
    counted,
    printable,
    under_rules,
)
from pytest_torchguard.policy.settings import RunInfo, Settings
from pytest_torchguard.report.files import amend_reports, write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.junit import has_been_written, write_junit
from pytest_torchguard.report.message import title, titled_messages
from pytest_torchguard.report.summary import fault_lines, summary
from pytest_torchguard.system.exits import ending, is_crash
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.log import RECORDS_LOST, Mailbox
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.watcher.stacks import ProcessStacks, read_processes, stack_lines
from pytest_torchguard.watcher.tracing import Stack

_FAILURES_SHOWN = 10
#: CI systems send SIGKILL five to ten seconds after SIGTERM.
_SECONDS_TO_ANSWER_SIGTERM = 3
_SECONDS_TO_READ = 2


class CutShortReport:
    def __init__(self, pid: int, mailbox: Mailbox, say: Callable[[str], None]) -> None:
        self._pid = pid
        self._mailbox = mailbox
        self._say = say
        #: Where every process was when SIGTERM came, if they could be read before it reached them.
        self._processes: list[ProcessStacks] = []
        #: When to report on a pytest that SIGTERM has not ended.
        self._due = math.inf
        #: Set once we have written the file, which must not pass for pytest's own.
        self._our_junit: JUnitFile | None = None

    def sigterm_came(self, *, reached_pytest: bool) -> None:
        if self._mailbox.has("root") and not self._mailbox.has("run"):
            self._due = min(self._due, time.monotonic() + _SECONDS_TO_ANSWER_SIGTERM)
            self._processes = [] if reached_pytest else self._read_processes()

    def poll(self) -> None:
        """A handler may keep pytest alive until SIGKILL follows. That ends the watcher too, so report before it."""
        if time.monotonic() > self._due:
            self._due = math.inf
            if not self._mailbox.has("run"):
                self._processes = self._processes or self._read_processes()
                with contextlib.suppress(Exception):  # if the watcher ended, the run would end with it
                    how = f"pytest got SIGTERM {when_it_ended(self._mailbox)}"
                    self._report(how, f"{how}, and has not ended yet", is_red=True, with_stacks=True)

    def give(self, status: int) -> Run | None:
        """pytest has ended. Returns what the reports now say, if any were written."""
        mailbox = self._mailbox
        if mailbox.has("unconfigured"):  # after an internal error, which pytest has reported
            write_reports(_run_so_far(mailbox), mailbox.last("info").settings)
        # Otherwise nothing is guarded, or a conftest has replaced this process by another pytest.
        elif mailbox.has("tests") and (mailbox.tests() or is_crash(status)):
            how = f"pytest {ending(status)} {when_it_ended(mailbox)}"
            with_stacks = status == -signal.SIGTERM or self._due < math.inf
            return self._report(how, f"the run was cut short: {how}", status != 0, with_stacks)
        return None

    def _report(self, how: str, last_line: str, is_red: bool, with_stacks: bool) -> Run:
        info: RunInfo = self._mailbox.last("info")
        settings, faults = info.settings, Faults()
        run, tests = _run_so_far(self._mailbox), list(self._mailbox.tests().values())
        evidence = [*(self._stack_lines(settings) if with_stacks else ()), *most_memory(self._mailbox)]
        with faults.contained("the JUnit report"):
            if (junit := self._our_junit or info.junit) and not has_been_written(junit):
                _write_junit(junit, tests, is_red, how, evidence)
                self._our_junit = junit._replace(old_mtime=junit.path.stat().st_mtime_ns)
        # Not those that only a leak has failed, whose text is that leak's message.
        leaking = {finding.owner.name for finding in run.findings if finding.severity == "fail"}
        run.failures = [
            test for test in tests if test.failed_at or (test.outcome == "failed" and test.nodeid not in leaking)
        ]
        run.unchecked.add(how)
        new_faults = amend_reports(run, faults, settings, final=not settings.searches_order)
        if self._mailbox.has("summarized"):
            lines = list(fault_lines(new_faults, settings))
        else:
            unsaid = replace(run, unchecked=run.unchecked - {how})  # the last line has that
            lines = [*_found_so_far(unsaid, tests, settings), *fault_lines(run.faults, settings)]
        for line in *lines, *evidence, printable(f"torchguard: {last_line}"):
            self._say(line)
        return run

    def _read_processes(self) -> list[ProcessStacks]:
        with contextlib.suppress(Exception):  # the signal matters more than the stacks
            return read_processes(self._pid, _SECONDS_TO_READ)
        return []

    def _stack_lines(self, settings: Settings) -> Iterator[str]:
        """What pystack has read, or else what pytest and each xdist worker have dumped themselves."""
        first, *others = self._processes or [ProcessStacks("pytest", [], "it has its own handler for SIGTERM")]
        if not self._processes:
            dumps = map(_dumped, self._mailbox.workers())
            others = [ProcessStacks("an xdist worker", stacks) for stacks in dumps if stacks]
        processes = [first.or_else(_dumped(self._mailbox)), *others]
        yield "torchguard: the stacks at SIGTERM, innermost frame first:"
        yield from stack_lines(processes, SourceFiles(str(settings.root)))
        if not self._processes:
            yield "  No other process was read, because the signal went straight to pytest."


def _run_so_far(mailbox: Mailbox) -> Run:
    finished: FinishedRun | None = mailbox.last("run")
    if finished:
        return finished.run
    info: RunInfo = mailbox.last("info")
    tests = [test for test in mailbox.tests().values() if test.guarded]
    run = Run(guarded=len(tests), faults=mailbox.last("faults") or {}, began=info.began)
    # So that a merge counts them once. Here a leak can't be told from a test's own failure.
    run.coverage = Coverage(
        {case_key(test.nodeid): "passed" if test.outcome == "passed" else "failed" for test in tests}
    )
    for finding in mailbox.read("findings"):
        run.add(finding)
    run.samples, settings = mailbox.read("samples"), info.settings
    for note in to_notes(causes_so_far(mailbox), settings):
        if not under_rules(note, settings.rules()).accepted_by:  # no rule makes it fail: it might have been given back
            run.add(note)
    if not mailbox.is_whole():
        run.faults["a part of this report"] = Fault(RECORDS_LOST)
    return run


def _write_junit(file: JUnitFile, tests: list[TestRecord], is_red: bool, how: str, evidence: list[str]) -> None:
    text = "\n".join([how, *evidence])
    cases = [
        replace(test, outcome="failed", reason=how, text=text) if test.outcome == "running" else test for test in tests
    ]
    # If no test has failed, the file needs an error of its own, or it would be green while the run is red.
    unexplained = is_red and all(case.outcome in ("passed", "skipped") for case in cases)
    write_junit(file, cases, text if unexplained else "")


def _found_so_far(run: Run, tests: list[TestRecord], settings: Settings) -> Iterator[str]:
    """What pytest would have printed at its end."""
    yield from ("", " torchguard ".center(80, "="))
    for test in run.failures if settings.verbose else run.failures[:_FAILURES_SHOWN]:
        yield from ("", title(test.nodeid), *map(printable, test.text.splitlines()), "")
    if not settings.report_only:  # the summary shows those
        leaks = [finding for finding in run.findings if finding.severity == "fail" and not finding.raised]
        yield from titled_messages(leaks if settings.verbose else leaks[:_FAILURES_SHOWN], settings)
    if run.findings or run.notes:
        yield from summary(run, settings)
    yield from annotation_lines(run.findings, settings)
    failed = [test for test in tests if test.outcome in ("failed", "error")]
    for test in failed if settings.verbose else failed[:_FAILURES_SHOWN]:
        yield printable(f"{test.outcome.upper()} {test.nodeid} - {test.reason}")
    done = sum(test.outcome != "running" for test in tests)
    yield f"torchguard: {counted(done, 'test')} had finished, and {len(failed)} had failed"


def _dumped(mailbox: Mailbox) -> list[Stack]:
    return list(parse_dump(mailbox.text("stacks at sigterm")).values())
