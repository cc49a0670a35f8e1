"""The watcher: pytest's parent process. It waits for pytest's end, has that reported, and ends as it should.

These are the names that pytest posts under in its mailbox, in the order of a run:

    info                 a `RunInfo`
    root, stall          the project's folder, once stacks are wanted; the seconds after which a test has stalled
    tests                the fields of a `TestRecord`, when a test starts and when it has finished
    imported, timed out  for the search of `order/`: the files that were collected; a test that pytest-timeout ends
    findings, faults     what has been found or switched off so far; `memory/progress.py` posts the memory that is kept
    own stacks, timeout  a test that has stalled, with this process's stacks; that pytest-timeout is about to fire
    exiting children     from each guarded child whose work has ended: its pid and its mailbox
    run                  a `FinishedRun`
    summarized           that pytest has printed its summary
    unconfigured         that pytest has run its last hook

`exit/records.py` has those that follow. Each xdist worker has a mailbox inside pytest's, whose watcher posts `end`.
It also marks `crashed at exit`, in case there is no room for that record.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from pytest_torchguard.exit.records import FinishedRun, Outcome
from pytest_torchguard.exit.verdict import ExitVerdict
from pytest_torchguard.model import Fault, Run
from pytest_torchguard.policy.settings import RunInfo
from pytest_torchguard.report.files import amend_reports, write_reports
from pytest_torchguard.system.exits import ending, is_crash
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.log import RECORDS_LOST, Mailbox
from pytest_torchguard.watcher.output import say
from pytest_torchguard.watcher.signals import GroupSignalDetector
from pytest_torchguard.watcher.supervisor import Supervisor, end_as

if TYPE_CHECKING:
    from pytest_torchguard.watcher.cut_short import CutShortReport


def watch_command(supervisor: Supervisor, path: str, *command: str) -> NoReturn:
    pid = supervisor.spawn(command, Mailbox(path))
    # Windows has only Ctrl-C and Ctrl-Break, which reach every process on the console by themselves.
    watch(supervisor, pid, path, GroupSignalDetector() if os.name == "posix" else None)


def watch(supervisor: Supervisor, pid: int, path: str, detector: GroupSignalDetector | None) -> NoReturn:
    mailbox = Mailbox(path)
    status = 3  # pytest's "internal error", in case the waiting itself fails

    @functools.cache
    def cut_short() -> CutShortReport:
        from pytest_torchguard.watcher.cut_short import CutShortReport  # a clean run never needs it

        return CutShortReport(pid, mailbox, say)

    try:
        end = supervisor.wait(pid, mailbox, detector, cut_short)
        status = end.status
        if detector:
            detector.stop()
        status = _report(Outcome.read(end, mailbox), supervisor, cut_short)
    except Exception as error:
        say(f"torchguard: switched off exit after a fault: {error!r}", stderr=True)
        info = mailbox.last("info")
        status = status or int(bool(info and info.settings.strict))
    finally:
        mailbox.remove()
        end_as(status)


def _report(outcome: Outcome, supervisor: Supervisor, cut_short: Callable[[], CutShortReport]) -> int:
    """Say how pytest and its workers ended, and return the status to end with."""
    mailbox = outcome.mailbox
    info: RunInfo | None = mailbox.last("info")
    finished: FinishedRun | None = mailbox.last("run")
    workers = mailbox.workers()
    if mailbox.has("unconfigured") and not all(each.is_whole() for each in (mailbox, *workers)):
        workers_ended = all(each.last("manifest") and each.last("end") for each in workers)
        if not (finished and outcome.manifest and workers_ended):
            return _report_without_records(outcome.end.status, info, finished, workers)
    if info is None:
        return outcome.end.status
    os.chdir(info.cwd)
    status, run = outcome.end.status, finished and finished.run
    if finished is None or not mailbox.has("unconfigured"):
        run = cut_short().give(status)
    elif outcome.manifest and outcome.end.interrupted:
        write_reports(finished.run, info.settings, final=not info.settings.searches_order)
        say("torchguard: interpreter exit was not judged: a signal interrupted it")
    elif outcome.manifest:
        status = ExitVerdict(info, finished, supervisor.replay, say).give(outcome, outcome.manifest.status)
    if run and info.settings.searches_order:
        _search_order(info, run, outcome, supervisor)
    if run and status and (info.settings.strict or run.unshown):
        from pytest_torchguard.report.summary import closing_lines

        for line in closing_lines(run, info.settings):
            say(line)
    return status


def _search_order(info: RunInfo, run: Run, outcome: Outcome, supervisor: Supervisor) -> None:
    """It comes last, because it may take minutes and never changes the status."""
    from pytest_torchguard.order.verdict import OrderVerdict
    from pytest_torchguard.report.summary import fault_lines

    faults, interrupted = Faults(), supervisor.was_interrupted or outcome.end.interrupted
    with faults.contained("order"):
        OrderVerdict(info, run, supervisor.replay, say).give(outcome.mailbox, outcome.end, interrupted=interrupted)
    for line in fault_lines(amend_reports(run, faults, info.settings), info.settings):
        say(line)


def _report_without_records(
    status: int, info: RunInfo | None, finished: FinishedRun | None, workers: list[Mailbox]
) -> int:
    """pytest has written its own reports. Of the exits, only a crash is still known."""
    say(f"torchguard: interpreter exit was not judged in full: {RECORDS_LOST}")
    if crashed := is_crash(status) or any(each.has("crashed at exit") for each in workers):
        what = f"pytest {ending(status)}" if is_crash(status) else "an xdist worker crashed"
        say(f"torchguard: interpreter exit was bad: {what}")
    if info and info.settings.strict:
        say("torchguard: --torchguard-strict fails this run for an exit that was not judged")
    if info and finished:
        finished.run.faults["exit"], finished.run.exit = Fault(RECORDS_LOST), "bad" if crashed else "unwatched"
        write_reports(finished.run, info.settings)
    fails = (info.settings.strict or (crashed and not info.settings.report_only)) if info else crashed
    return status or int(fails)
