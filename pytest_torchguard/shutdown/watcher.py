"""The watcher: pytest's parent process. It waits for pytest's end, has that reported, and ends as it should."""

import contextlib
import os
import shutil
import sys
from typing import NoReturn

from pytest_torchguard.report.files import write_reports
from pytest_torchguard.shutdown.cut_short import CutShortReport
from pytest_torchguard.shutdown.linux import GroupSignalDetector, InheritedSignals, become_parent
from pytest_torchguard.shutdown.mailbox import FinishedRun, Mailbox, Outcome, RunInfo
from pytest_torchguard.shutdown.supervisor import Supervisor, end_as
from pytest_torchguard.shutdown.verdict import ExitVerdict


def watch_command(*command: str) -> NoReturn:
    mailbox, inherited = Mailbox.create(), become_parent()
    watch(Supervisor(inherited).spawn(command, mailbox), mailbox.path, inherited, GroupSignalDetector())


def watch(pid: int, path: str, inherited: InheritedSignals, detector: GroupSignalDetector) -> NoReturn:
    mailbox, supervisor = Mailbox(path), Supervisor(inherited)
    status = 3  # pytest's "internal error", in case the waiting itself fails
    try:
        cut_short = CutShortReport(pid, mailbox, say)
        outcome = supervisor.wait(pid, mailbox, detector, cut_short)
        status = outcome.status
        detector.stop()
        status = _report(supervisor, mailbox, cut_short, outcome)
    except Exception as error:
        print(f"torchguard: switched off exit after a fault: {error!r}", file=sys.stderr, flush=True)
        info = mailbox.last("info")
        status = status or int(bool(info and info.settings.strict))
    finally:
        shutil.rmtree(mailbox.path, ignore_errors=True)
        end_as(status)


def _report(supervisor: Supervisor, mailbox: Mailbox, cut_short: CutShortReport, outcome: Outcome) -> int:
    """Say how pytest and its workers ended, and return the status to end with."""
    info: RunInfo | None = mailbox.last("info")
    finished: FinishedRun | None = mailbox.last("run")
    if info is None:
        return outcome.status
    os.chdir(info.cwd)
    if finished is None or not mailbox.has("unconfigured"):
        cut_short.give(outcome)
    elif outcome.manifest and outcome.interrupted:
        write_reports(finished.run, info.settings)
        say("torchguard: interpreter exit was not judged: a signal interrupted it")
    elif outcome.manifest:
        return ExitVerdict(supervisor, mailbox, info, finished, say).give(outcome, outcome.manifest.status)
    return outcome.status


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="backslashreplace"))
