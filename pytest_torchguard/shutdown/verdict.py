"""The verdict on the exits of a run that pytest has finished: printing it, and bringing the reports up to date."""

import json
import signal
from collections.abc import Callable
from pathlib import Path

from pytest_torchguard.model import Fault, Finding, Run, counted
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.junit import amend_junit
from pytest_torchguard.report.message import printable, titled_messages
from pytest_torchguard.report.summary import fault_lines, stale_lines
from pytest_torchguard.shutdown.cut_short import how_it_ended, most_memory
from pytest_torchguard.shutdown.exit_blame import ExitBlame
from pytest_torchguard.shutdown.mailbox import FinishedRun, Mailbox, Outcome, RunInfo
from pytest_torchguard.shutdown.replay import Replayer
from pytest_torchguard.shutdown.supervisor import Supervisor
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.files import write_atomically

_INTERRUPTED = 2
#: pytest's statuses for an interrupt, an internal error and a usage error say more than 1 would.
_STATUSES_KEPT = (2, 3, 4)


class ExitVerdict:
    def __init__(
        self, supervisor: Supervisor, mailbox: Mailbox, info: RunInfo, finished: FinishedRun, say: Callable[[str], None]
    ) -> None:
        self._supervisor = supervisor
        self._mailbox = mailbox
        self._info = info
        self._finished = finished
        self._say = say
        self._policy = Policy(info.settings)
        self._faults = Faults()

    def give(self, outcome: Outcome, chosen: int) -> int:
        """`outcome` is pytest's own, and `chosen` the status that pytest chose. Return the status to end with."""
        run, settings = self._finished.run, self._info.settings
        workers = [(mailbox, mailbox.last("outcome")) for mailbox in self._mailbox.of_workers()]
        outcomes = [each for _, each in workers if each] + [outcome]
        blame = self._blame(outcomes, chosen)
        findings = blame.findings(outcomes)
        failing = [finding for finding in findings if self._policy.fails(finding)]

        reasons = [_why_unseen("an xdist worker", *worker) for worker in workers]
        reasons += [_why_unseen("pytest", self._mailbox, outcome), self._finished.unwatched]
        unseen = [reason for reason in reasons if reason]
        if blame.not_isolated:
            first, *others = blame.not_isolated.values()
            self._faults["isolate"] = Fault(first + (f"; and {counted(len(others), 'more test')}" if others else ""))
        saw_all = not (unseen or blame.not_isolated)

        self._fail_tests(failing)
        stale = self._reconcile_baseline(findings, saw_all)
        for finding in findings:
            run.add(finding)
        run.stale += stale
        run.exit = "bad" if blame.saw_bad_exit else "clean" if saw_all else "unwatched"
        if unseen:
            run.faults["exit"] = Fault("; ".join(unseen))
        new_faults = self._write_reports(run)

        for line in (
            *titled_messages([finding for finding in findings if finding.severity != "accepted"], settings),
            *annotation_lines(findings, settings),
            *stale_lines(stale),
            *fault_lines(new_faults, settings),
            *(printable(f"torchguard: an exit was not judged: {reason}") for reason in unseen),
            *(most_memory(run) if any(map(_may_be_out_of_memory, outcomes)) else ()),
            _last_line(run, findings, failing),
        ):
            self._say(line)
        if failing or (settings.strict and (stale or new_faults)):
            return chosen if chosen in _STATUSES_KEPT else 1
        return chosen if outcome.hung else outcome.status

    def _blame(self, outcomes: list[Outcome], chosen: int) -> ExitBlame:
        def progress(line: str) -> None:
            self._say(printable(line))

        manifests = [outcome.manifest for outcome in outcomes if outcome.manifest]
        tests = {name: test for manifest in manifests for name, test in manifest.tests.items()}
        replayer = Replayer(self._supervisor, self._info, tests, progress)
        return ExitBlame(self._policy, replayer, progress, _why_no_replays(self._info.settings, chosen))

    def _fail_tests(self, failing: list[Finding]) -> None:
        """pytest wrote these files before the exit was known."""
        info = self._info
        if failing and info.junit:
            with self._faults.contained("the JUnit report"):
                amend_junit(info.junit, failing, list(self._mailbox.tests()), info.settings)
        if failing and info.last_failed:
            with self._faults.contained("the --lf cache"):
                _mark_failed(info.last_failed, [f.owner.name for f in failing if f.owner.type == "test"])

    def _reconcile_baseline(self, findings: list[Finding], saw_all: bool) -> list[str]:
        """Return the stale exit entries. There are none if an exit was not seen, since any entry may be for that."""
        if coverage := self._finished.coverage:
            with self._faults.contained("the baseline"):
                findings = [*self._finished.run.findings, *findings]  # the run has those about its children's exits
                return coverage.reconcile(self._policy, findings, ["exit"] if saw_all else [])
        return []

    def _write_reports(self, run: Run) -> dict[str, Fault]:
        """Return the faults that are still to be printed."""
        told = set(run.faults)
        run.faults.update(self._faults)
        write_reports(run, self._info.settings)
        return {check: fault for check, fault in run.faults.items() if check not in told}


def _why_no_replays(settings: Settings, chosen: int) -> str:
    if chosen == _INTERRUPTED:
        return "the run was interrupted"
    if settings.rank:
        return f"pytest is one of {settings.rank.world_size} ranks, and alone it would wait for the others"
    return ""


def _why_unseen(who: str, mailbox: Mailbox, outcome: Outcome | None) -> str:
    """Empty if this process's exit was seen from its start to its end."""
    if outcome is None:
        return f"{who} was killed, or is still running"
    if outcome.manifest is None:
        return f"{who} {how_it_ended(mailbox, outcome)}"
    if outcome.interrupted:
        return f"a signal interrupted the exit of {who}"
    if not outcome.recorded and outcome.status == outcome.manifest.status:
        return f"what {who} wrote to stderr at its exit could not be recorded"
    return ""


def _may_be_out_of_memory(outcome: Outcome) -> bool:
    return outcome.status == -signal.SIGKILL and not outcome.hung


def _last_line(run: Run, findings: list[Finding], failing: list[Finding]) -> str:
    names = ", ".join(dict.fromkeys(finding.owner.name for finding in failing or findings))
    if failing:
        verdict = f"FAILED: {names}"
    elif run.exit == "bad":
        verdict = f"was bad, which this run does not fail for: {names}"
    elif run.exit == "unwatched":
        verdict = "was only partly checked"
    else:
        verdict = "was slow" if findings else "was clean"
    return printable(f"torchguard: interpreter exit {verdict}")


def _mark_failed(path: Path, tests: list[str]) -> None:
    failed = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    write_atomically(path, json.dumps({**failed, **dict.fromkeys(tests, True)}, indent=2))
