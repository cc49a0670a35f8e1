"""Replaying tests to see how the interpreter then exits, and learning which of them really ran."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_torchguard.exit.records import Outcome
from pytest_torchguard.exit.symptoms import Symptom, symptoms
from pytest_torchguard.model import ProcessEnd, TestRecord, without_group
from pytest_torchguard.replay.replayer import Replayer, why_unfinished
from pytest_torchguard.replay.requests import Collected, ReplayRequest
from pytest_torchguard.system.exits import SLOW
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.source_files import SourceFiles

_HOW_IT_ENDED = {"skipped": "was skipped", "error": "failed in a fixture", "failed": "failed"}


@dataclass
class Replay:
    found: list[Symptom] = field(default_factory=list)
    #: The files that it did not collect, and the tests that it did not run to their end, each with what happened.
    missed: dict[str, str] = field(default_factory=dict)
    #: Why it proves nothing at all, such as that pytest did not start.
    failure: str = ""

    @property
    def gap(self) -> str:
        """What it does not prove, in one line. Empty if it ran everything."""
        if self.failure or not self.missed:
            return self.failure
        (name, what), *others = self.missed.items()
        return f"{name} {what}" + (f", and {len(others)} more did not run either" if others else "")

    @property
    def result(self) -> str:
        return "bad exit" if self.found else f"not conclusive: {self.gap}" if self.gap else "clean"


class ExitReplays:
    def __init__(self, replayer: Replayer, first_run: Mapping[str, TestRecord], sources: SourceFiles) -> None:
        self._replayer = replayer
        self._first_run = first_run
        self._sources = sources

    def _arguments(self, nodeids: list[str]) -> list[str]:
        return ["--torchguard", *self._replayer.arguments(nodeids)]

    def command(self, nodeids: list[str]) -> str:
        return self._replayer.command(self._arguments(nodeids))

    def alone(self, request: ReplayRequest, what: str, limit: float | None = None) -> Replay:
        """Run the command that `command` prints for these tests."""
        read = functools.partial(self._read, request.tests, [])
        return self._replayer.run(self._arguments(request.tests), request, what, read, limit)

    def in_the_suite(self, request: ReplayRequest, files: list[str], what: str, limit: float | None = None) -> Replay:
        """Run with the user's own arguments. It is expected to collect these files."""
        self._replayer.require(sum(self._first_run[test].seconds for test in request.tests))
        return self._replayer.run(None, request, what, functools.partial(self._read, request.tests, files), limit)

    def _read(self, tests: list[str], files: list[str], end: ProcessEnd, mailbox: Mailbox) -> Replay:
        if failure := why_unfinished(end, mailbox):
            return Replay(failure=failure)
        collected = Collected.read(mailbox)
        outcome, ran = Outcome.read(end, mailbox), mailbox.tests()
        found = [symptom for symptom in symptoms(outcome, self._sources) if symptom.signature is not SLOW]
        missed = {file: collected.why_not(file) for file in files if file not in collected.files}
        missed |= {test: what for test in tests if (what := self._why_missed(test, ran, collected))}
        replay = Replay(found, missed)
        if not found:
            doubt = "its exit could not be recorded" if outcome.stderr is None else ""
            replay.failure = replay.gap if files and missed.keys() >= set(files) else doubt
        return replay

    def _why_missed(self, test: str, ran: dict[str, TestRecord], collected: Collected) -> str:
        """Empty if it passed, or stopped where it had stopped in the first run."""
        record = ran.get(test) or ran.get(without_group(test))
        if record is None or record.outcome == "running":
            return collected.why_not(test)
        first = self._first_run[test]
        if record.outcome == "passed" or (record.outcome, record.failed_at) == (first.outcome, first.failed_at):
            return ""
        return f"{_HOW_IT_ENDED[record.outcome]} ({record.reason})"
