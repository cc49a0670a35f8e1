"""Reporting on a run that pytest did not finish: it was killed, it crashed, or something called os._exit()."""

import collections
import signal
from collections.abc import Iterator
from dataclasses import replace

from pytest_torchguard.model import Fault, Finding, JUnitFile, Run, TestRecord, counted, in_bytes
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.junit import write_junit, written_by_this_run
from pytest_torchguard.report.message import printable, titled_messages
from pytest_torchguard.report.summary import fault_lines, summary
from pytest_torchguard.shutdown.mailbox import FinishedRun, Mailbox, Outcome, RunInfo
from pytest_torchguard.shutdown.stacks import ProcessStacks, Stack, parse_dump, stack_lines
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.source_files import SourceFiles

_FAILURES_SHOWN = 10
_MEMORY_OWNERS_SHOWN = 5


def how_it_ended(mailbox: Mailbox, outcome: Outcome) -> str:
    if running := mailbox.running_tests():
        return f"{outcome.ending} while {', '.join(running)} {'were' if len(running) > 1 else 'was'} running"
    return f"{outcome.ending} before interpreter exit, while no test was running"


def report_cut_short(mailbox: Mailbox, info: RunInfo, outcome: Outcome, at_sigterm: list[ProcessStacks]) -> list[str]:
    """Write the report files, and return the lines to print."""
    settings, tests, faults = info.settings, list(mailbox.tests().values()), Faults()
    finished: FinishedRun | None = mailbox.last("run")
    run = finished.run if finished else _run_so_far(mailbox, tests)
    if mailbox.has("unconfigured"):  # after an internal error, which pytest has reported
        write_reports(run, settings)
        return []
    if not mailbox.has("tests") or (not tests and outcome.status >= 0):
        return []  # nothing is guarded, or a conftest has replaced this process by another pytest

    ending = f"pytest {how_it_ended(mailbox, outcome)}"
    stacks = list(_stacks(mailbox, at_sigterm, settings)) if outcome.status == -signal.SIGTERM else []
    evidence = [*stacks, *_most_memory(run.notes + run.findings)]
    with faults.contained("the JUnit report"):
        if info.junit and not written_by_this_run(info.junit):
            _write_junit(info.junit, tests, outcome.status, ending, evidence)
    summarized = mailbox.has("summarized")
    told = {"exit", *run.faults} if summarized else {"exit"}
    run.faults.update(faults, exit=Fault(ending))
    write_reports(run, settings)

    lines = [] if summarized else list(_found_so_far(run, tests, settings))
    lines += fault_lines({check: fault for check, fault in run.faults.items() if check not in told}, settings)
    return [*lines, *evidence, printable(f"torchguard: the run was cut short: {ending}")]


def _run_so_far(mailbox: Mailbox, tests: list[TestRecord]) -> Run:
    run = Run(guarded=sum(test.guarded for test in tests), faults=mailbox.last("faults") or {})
    for finding in mailbox.read("findings"):
        run.add(finding)
    return run


def _write_junit(file: JUnitFile, tests: list[TestRecord], status: int, ending: str, evidence: list[str]) -> None:
    text = "\n".join([ending, *evidence])
    cases = [
        replace(test, outcome="failed", reason=ending, text=text) if test.outcome == "running" else test
        for test in tests
    ]
    # If no test has failed, the file needs an error of its own, or it would be green while the run is red.
    unexplained = status != 0 and all(case.outcome in ("passed", "skipped") for case in cases)
    write_junit(file, cases, text if unexplained else "")


def _found_so_far(run: Run, tests: list[TestRecord], settings: Settings) -> Iterator[str]:
    """What pytest would have printed at its end."""
    yield from ("", " torchguard ".center(80, "="))
    if not settings.report_only:  # the summary shows those
        leaks = [finding for finding in run.findings if finding.severity == "fail"]
        yield from titled_messages(leaks if settings.verbose else leaks[:_FAILURES_SHOWN], settings)
    if run.findings or run.notes:
        yield from summary(run, settings)
    yield from annotation_lines(run.findings, settings)
    failed = [test for test in tests if test.outcome in ("failed", "error")]
    for test in failed if settings.verbose else failed[:_FAILURES_SHOWN]:
        yield printable(f"{test.outcome.upper()} {test.nodeid} - {test.reason}")
    done = sum(test.outcome != "running" for test in tests)
    yield f"torchguard: {counted(done, 'test')} had finished, and {len(failed)} had failed"


def _most_memory(findings: list[Finding]) -> Iterator[str]:
    """When memory runs out, the test that is running is often not the one that took it."""
    sizes: collections.Counter[str] = collections.Counter()
    for finding in findings:
        if finding.kind == "memory" and finding.size:
            sizes[finding.owner.name] += finding.size
    if sizes:
        yield "torchguard: these had left the most memory:"
    for owner, size in sizes.most_common(_MEMORY_OWNERS_SHOWN):
        yield printable(f"{in_bytes(size):>12}  {owner}")


def _stacks(mailbox: Mailbox, at_sigterm: list[ProcessStacks], settings: Settings) -> Iterator[str]:
    """pystack has read them if SIGTERM came to the watcher alone. Otherwise there is what each pytest has dumped."""
    first, *others = at_sigterm or [ProcessStacks("pytest", [], "a handler for SIGTERM had replaced ours")]
    if not at_sigterm:
        dumps = map(_dumped, mailbox.of_workers())
        others = [ProcessStacks("an xdist worker", stacks) for stacks in dumps if stacks]
    processes = [first._replace(stacks=first.stacks or _dumped(mailbox)), *others]
    yield "torchguard: the stacks when SIGTERM came, innermost frame first:"
    yield from stack_lines(processes, SourceFiles(str(settings.root)))
    if not at_sigterm:
        yield "  Other processes were not read: the signal did not come through the process that you started."


def _dumped(mailbox: Mailbox) -> list[Stack]:
    return list(parse_dump(mailbox.text("stacks at sigterm")).values())
