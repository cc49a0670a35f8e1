"""The exit verdict: printing it, adding it to the finished reports, and choosing the exit status."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from pytest_torchguard.model import Finding, Run
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.staleness import RunCoverage
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.message import message, printable
from pytest_torchguard.report.summary import fault_lines, stale_lines
from pytest_torchguard.shutdown.naming import Naming
from pytest_torchguard.shutdown.outcome import Outcome
from pytest_torchguard.shutdown.records import Brief, Folder
from pytest_torchguard.shutdown.replay import Replayer
from pytest_torchguard.shutdown.supervision import Supervisor
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.files import write_atomically

_INTERRUPTED = 2
_STATUSES_KEPT = (2, 3, 4)


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="backslashreplace"))


def conclude(supervisor: Supervisor, folder: Folder, outcome: Outcome) -> int:
    """Return the status to end with."""
    brief: Brief | None = folder.last("brief")
    if brief is None:
        return outcome.status
    run, coverage = folder.last("run") or (None, None)
    if run is None:  # pytest died in mid-run
        write_reports(Run(findings=folder.read("findings")), brief.settings)
    if run is None or outcome.farewell is None or outcome.disturbed:
        return outcome.status

    settings, chosen, faults = brief.settings, outcome.farewell.status, Faults()
    workers = [worker for subfolder in folder.subfolders() if (worker := subfolder.last("outcome"))]
    policy = Policy(settings)
    os.chdir(brief.folder)
    interrupted = chosen == _INTERRUPTED or supervisor.signalled is not None
    naming = Naming(policy, Replayer(supervisor, brief, _say_printable), _say_printable, not interrupted)
    findings = naming.findings([*workers, outcome])
    failing = [finding for finding in findings if policy.fails(finding)]

    stale = _amend_files(brief, policy, findings, coverage, faults)
    run.findings += findings
    run.stale += stale
    run.exit = "bad" if any(finding.subject != "slow" for finding in findings) else "clean"
    told = set(run.faults)
    run.faults.update(faults)
    write_reports(run, settings)

    for finding in findings:
        if finding.severity != "accepted":
            say(f"\n{printable(finding.owner.name).center(len(finding.owner.name) + 2).center(80, '_')}")
            say(message(finding, settings) + "\n")
    new_faults = {check: fault for check, fault in run.faults.items() if check not in told}
    for line in *annotation_lines(findings, settings), *stale_lines(stale), *fault_lines(new_faults):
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
    brief: Brief, policy: Policy, findings: list[Finding], coverage: RunCoverage | None, faults: Faults
) -> list[str]:
    """Bring JUnit, the --lf cache and the baseline up to date, and return the stale exit entries."""
    failing = [finding for finding in findings if policy.fails(finding)]
    if failing and brief.junit:
        with faults.contained("the JUnit report"):
            from pytest_torchguard.report.junit import amend_junit

            amend_junit(brief.junit, failing, brief.settings)
    if failing and brief.last_failed:
        with faults.contained("the --lf cache"):
            _mark_failed(brief.last_failed, [f.owner.name for f in failing if f.owner.type == "test"])
    with faults.contained("the baseline"):
        return coverage.reconcile(policy, findings, ["exit"]) if coverage else []
    return []


def _mark_failed(path: Path, tests: list[str]) -> None:
    failed = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    write_atomically(path, json.dumps({**failed, **dict.fromkeys(tests, True)}, indent=2))
