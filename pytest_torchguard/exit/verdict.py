"""The verdict on the exits of a run that pytest has finished: printing it, and bringing the reports up to date.

A clean run gets here too, so what only a bad exit needs is imported late.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pytest_torchguard.exit.records import FinishedRun, Outcome, when_it_ended
from pytest_torchguard.exit.symptoms import symptoms
from pytest_torchguard.model import BaselineReview, Fault, Finding, Run, counted, printable
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import BASELINE, RunInfo
from pytest_torchguard.policy.verdict import why_it_fails
from pytest_torchguard.report.files import amend_reports
from pytest_torchguard.system.exits import ending
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.source_files import SourceFiles

if TYPE_CHECKING:
    from pytest_torchguard.replay.replayer import Runner

_INTERRUPTED, _KILLED = 2, -9
#: pytest's statuses for an interrupt, an internal error and a usage error say more than 1 would.
_STATUSES_KEPT = (2, 3, 4)


class ExitVerdict:
    def __init__(self, info: RunInfo, finished: FinishedRun, runner: Runner, say: Callable[[str], None]) -> None:
        self._info = info
        self._finished = finished
        self._runner = runner
        self._say = say
        self._policy = Policy(info.settings)
        self._faults = Faults()

    def give(self, outcome: Outcome, chosen: int) -> int:
        """`outcome` is pytest's own, and `chosen` the status that pytest chose. Return the status to end with."""
        run, settings = self._finished.run, self._info.settings
        workers = [(end := each.last("end")) and Outcome.read(end, each) for each in outcome.mailbox.workers()]
        outcomes = [*filter(None, workers), outcome]
        findings, saw_bad_exit = self._findings(outcomes, chosen)
        failing = [finding for finding in findings if self._policy.fails(finding)]

        reasons = [*(_why_unseen("an xdist worker", each) for each in workers), _why_unseen("pytest", outcome)]
        unseen = [reason for reason in (*reasons, self._finished.unwatched) if reason]
        saw_all = not (unseen or self._faults)

        if failing:
            self._fail_tests(failing, list(outcome.mailbox.tests()))
        for finding in findings:
            run.add(finding)
        run.exit = "bad" if saw_bad_exit else "clean" if saw_all else "unwatched"
        run.unseen_exit = "; ".join(unseen)
        review = self._review_baseline(run, saw_all)
        new_faults = amend_reports(run, self._faults, settings, final=not settings.searches_order)

        if findings or review.stale or review.added or review.removed or new_faults or unseen:
            for line in self._lines(findings, review, new_faults, unseen, outcomes):
                self._say(line)
        self._say(_last_line(run, findings, failing))
        if why_it_fails(Run(findings, faults=new_faults, baseline=review), settings):
            return chosen if chosen in _STATUSES_KEPT else 1
        return chosen if outcome.end.hung else outcome.end.status

    def _findings(self, outcomes: list[Outcome], chosen: int) -> tuple[list[Finding], bool]:
        """Also whether any exit was worse than slow."""
        settings = self._info.settings
        sources = SourceFiles(str(settings.root))
        if not any(symptoms(each, sources) or (each.manifest and each.manifest.isolated) for each in outcomes):
            return [], False
        from pytest_torchguard.exit.causes import ExitBlame
        from pytest_torchguard.replay.replayer import why_no_replays

        obstacle = why_no_replays(settings, [each.mailbox for each in outcomes], interrupted=chosen == _INTERRUPTED)
        blame = ExitBlame(self._policy, self._info, outcomes, self._runner, self._say, obstacle)
        findings = blame.findings()
        if blame.not_isolated:
            first, *others = blame.not_isolated.values()
            self._faults["isolate"] = Fault(first + (f"; and {counted(len(others), 'more test')}" if others else ""))
        return findings, blame.saw_bad_exit

    def _lines(
        self,
        findings: list[Finding],
        review: BaselineReview,
        faults: dict[str, Fault],
        unseen: list[str],
        outcomes: list[Outcome],
    ) -> Iterator[str]:
        from pytest_torchguard.memory.progress import most_memory
        from pytest_torchguard.report.baseline_review import change_lines
        from pytest_torchguard.report.github import annotation_lines
        from pytest_torchguard.report.message import titled_messages
        from pytest_torchguard.report.summary import fault_lines

        settings = self._info.settings
        yield from titled_messages([finding for finding in findings if finding.severity != "accepted"], settings)
        yield from annotation_lines(findings, settings)
        yield from change_lines(review, settings)
        yield from fault_lines(faults, settings)
        yield from (printable(f"torchguard: an exit was not judged: {reason}") for reason in unseen)
        if any(each.end.status == _KILLED and not each.end.hung for each in outcomes):  # out of memory?
            yield from most_memory(outcomes[-1].mailbox)

    def _fail_tests(self, failing: list[Finding], tests: list[str]) -> None:
        """pytest wrote these files before the exit was known."""
        from pytest_torchguard.report.junit import amend_junit
        from pytest_torchguard.report.last_failed import mark_failed

        info = self._info
        if info.junit:
            with self._faults.contained("the JUnit report"):
                amend_junit(info.junit, failing, tests, info.settings)
        if info.last_failed:
            with self._faults.contained("the --lf cache"):
                mark_failed(info.last_failed, [f.owner.name for f in failing if f.owner.type == "test"])

    def _review_baseline(self, run: Run, saw_all: bool) -> BaselineReview:
        """Of its exit entries. None is stale if an exit was not seen, since any entry may be for that."""
        review = BaselineReview()
        if run.coverage and saw_all:
            run.coverage.kinds |= {"exit"} - self._info.settings.off
        if self._policy.baseline:
            with self._faults.contained(BASELINE):
                from pytest_torchguard.report.ranks import review_with_ranks

                review = review_with_ranks(run, self._policy, ["exit"])
        run.baseline.extend(review)
        return review


def _why_unseen(who: str, outcome: Outcome | None) -> str:
    """Empty if this process's exit was seen from its start to its end."""
    if outcome is None:
        return f"{who} was killed, or is still running"
    if outcome.manifest is None:
        return f"{who} {ending(outcome.end.status)} {when_it_ended(outcome.mailbox)}"
    if outcome.end.interrupted:
        return f"a signal interrupted the exit of {who}"
    if outcome.stderr is None and outcome.end.status == outcome.manifest.status:
        return f"what {who} wrote to stderr at its exit could not be recorded"
    return ""


def _last_line(run: Run, findings: list[Finding], failing: list[Finding]) -> str:
    names = ", ".join(dict.fromkeys(finding.owner.name for finding in failing or findings))
    if failing:
        verdict = f"FAILED: {names}"
    elif run.exit == "bad":
        verdict = f"was bad ({names}). The plugin fails nothing for it, but the process keeps its own status"
    elif run.exit == "unwatched":
        verdict = "was only partly checked"
    else:
        verdict = "was slow" if findings else "was clean"
    return printable(f"torchguard: interpreter exit {verdict}")
