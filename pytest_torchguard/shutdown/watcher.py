"""The watcher: pytest's parent process. It waits for pytest's end, judges the exit, and amends the reports."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from pytest_torchguard.model import Finding, Run
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.staleness import RunCoverage
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.junit import amend_junit
from pytest_torchguard.report.message import message, printable
from pytest_torchguard.report.summary import fault_lines, stale_lines
from pytest_torchguard.shutdown.exit_blame import ExitBlame
from pytest_torchguard.shutdown.linux import GroupSignalDetector, become_parent
from pytest_torchguard.shutdown.mailbox import Mailbox, Outcome, RunInfo
from pytest_torchguard.shutdown.replay import Replayer
from pytest_torchguard.shutdown.supervisor import Supervisor, end_as
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.files import write_atomically

_INTERRUPTED = 2
#: pytest's statuses for an interrupt, an internal error and a usage error say more than 1 would.
_STATUSES_KEPT = (2, 3, 4)


def watch_command(*command: str) -> NoReturn:
    mailbox, mask = Mailbox.create(), become_parent()
    watch(Supervisor(mask).spawn(command, mailbox), mailbox.path, mask, GroupSignalDetector())


def watch(pid: int, path: str, mask: list[int], detector: GroupSignalDetector) -> NoReturn:
    mailbox, supervisor = Mailbox(path), Supervisor(mask)
    status = 3  # pytest's "internal error", in case the waiting itself fails
    try:
        outcome = supervisor.wait(pid, mailbox, detector)
        status = outcome.status
        detector.stop()
        status = _judge(supervisor, mailbox, outcome)
    except Exception as error:
        print(f"torchguard: switched off exit after a fault: {error!r}", file=sys.stderr, flush=True)
        info = mailbox.last("info")
        status = status or int(bool(info and info.settings.strict))
    finally:
        shutil.rmtree(mailbox.path, ignore_errors=True)
        end_as(status)


def _judge(supervisor: Supervisor, mailbox: Mailbox, outcome: Outcome) -> int:
    """Report on the exit of pytest and its workers, and return the status to end with."""
    info: RunInfo | None = mailbox.last("info")
    if info is None:
        return outcome.status
    run, coverage = mailbox.last("run") or (None, None)
    if run is None:  # pytest died in mid-run
        so_far = Run()
        for finding in mailbox.read("findings"):
            so_far.add(finding)
        write_reports(so_far, info.settings)
    if run is None or outcome.manifest is None or outcome.interrupted:
        return outcome.status

    settings, chosen, faults = info.settings, outcome.manifest.status, Faults()
    workers = [worker for subfolder in mailbox.of_workers() if (worker := subfolder.last("outcome"))]
    policy = Policy(settings)
    os.chdir(info.cwd)
    interrupted = chosen == _INTERRUPTED or supervisor.stop_signal is not None
    blame = ExitBlame(policy, Replayer(supervisor, info, _say_printable), _say_printable, not interrupted)
    findings = blame.findings([*workers, outcome])
    failing = [finding for finding in findings if policy.fails(finding)]

    stale = _amend_files(info, policy, findings, coverage, faults)
    run.findings += findings
    run.stale += stale
    run.exit = "bad" if blame.saw_bad_exit else "clean"
    told = set(run.faults)
    run.faults.update(faults)
    write_reports(run, settings)

    for finding in findings:
        if finding.severity != "accepted":
            say(f"\n{printable(finding.owner.name).center(len(finding.owner.name) + 2).center(80, '_')}")
            say(message(finding, settings) + "\n")
    new_faults = {check: fault for check, fault in run.faults.items() if check not in told}
    for line in *annotation_lines(findings, settings), *stale_lines(stale), *fault_lines(new_faults, settings):
        say(line)
    say(_last_line(run, findings, failing))

    strict = settings.strict and bool(stale or new_faults)
    if failing or strict:
        return chosen if chosen in _STATUSES_KEPT else 1
    return chosen if outcome.hung else outcome.status


def _say_printable(text: str) -> None:
    say(printable(text))


def _last_line(run: Run, findings: list[Finding], failing: list[Finding]) -> str:
    if run.exit == "clean":
        return "torchguard: interpreter exit was clean"
    names = ", ".join(dict.fromkeys(finding.owner.name for finding in failing or findings))
    verdict = "FAILED" if failing else "was bad, which this run does not fail for"
    return printable(f"torchguard: interpreter exit {verdict}: {names}")


def _amend_files(
    info: RunInfo, policy: Policy, findings: list[Finding], coverage: RunCoverage | None, faults: Faults
) -> list[str]:
    """Bring JUnit, the --lf cache and the baseline up to date, and return the stale exit entries."""
    failing = [finding for finding in findings if policy.fails(finding)]
    if failing and info.junit:
        with faults.contained("the JUnit report"):
            amend_junit(info.junit, failing, info.settings)
    if failing and info.last_failed:
        with faults.contained("the --lf cache"):
            _mark_failed(info.last_failed, [f.owner.name for f in failing if f.owner.type == "test"])
    with faults.contained("the baseline"):
        return coverage.reconcile(policy, findings, ["exit"]) if coverage else []
    return []


def _mark_failed(path: Path, tests: list[str]) -> None:
    failed = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    write_atomically(path, json.dumps({**failed, **dict.fromkeys(tests, True)}, indent=2))


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="backslashreplace"))
