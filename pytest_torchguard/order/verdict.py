"""After a run: explaining each victim in turn, printing the results, and adding them to the reports."""

from collections.abc import Callable, Iterator

from pytest_torchguard.model import Finding, ProcessEnd, Run, counted, first_few, grouped, printable, without_group
from pytest_torchguard.order.causes import Cause, CauseSearch, NoCause, others_with
from pytest_torchguard.order.notes import note_of
from pytest_torchguard.order.trials import Trials
from pytest_torchguard.order.victims import Victim, victims_in
from pytest_torchguard.policy.settings import RunInfo
from pytest_torchguard.replay.replayer import Replayer, Runner, why_no_replays
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.junit import add_order_notes
from pytest_torchguard.report.message import message
from pytest_torchguard.system.log import Mailbox

_NAMES_SHOWN = 10


class OrderVerdict:
    def __init__(self, info: RunInfo, run: Run, runner: Runner, say: Callable[[str], None]) -> None:
        self._info = info
        self._run = run
        self._say = say
        self._replayer = Replayer(runner, info, say)
        self._trials = Trials(self._replayer, info)

    def give(self, mailbox: Mailbox, end: ProcessEnd, *, interrupted: bool) -> None:
        """`mailbox` and `end` are pytest's own."""
        settings = self._info.settings
        victims = self._victims(mailbox, end)
        obstacle = why_no_replays(settings, [mailbox, *mailbox.workers()], interrupted=interrupted)
        obstacle = obstacle or ("" if settings.bisect_budget else "torchguard_bisect_budget is 0")
        if settings.bisect_test and not any(settings.asks_about(victim.nodeid) for victim in victims):
            self._replayer.tell(f"{settings.bisect_test} was not replayed: it did not run, or a rule accepts it")
        if victims and obstacle:
            self._replayer.tell(f"no test was replayed to see if its result depends on order, because {obstacle}")
        elif victims:
            causes, reasons = self._explain(victims)
            notes = list(map(self._note, causes))
            for note in notes:
                self._run.add(note)
            for line in *self._lines(notes, reasons), *annotation_lines(notes, settings):
                self._say(line)
            if notes and self._info.junit:
                add_order_notes(self._info.junit, notes, list(mailbox.tests()), settings)

    def _victims(self, mailbox: Mailbox, end: ProcessEnd) -> list[Victim]:
        settings = self._info.settings
        ends = [(mailbox, end), *((worker, worker.last("end")) for worker in mailbox.workers())]
        found = {victim.nodeid: victim for each, how in ends if how for victim in victims_in(each, how, settings)}
        # `leak_guard` has named the cause of the errors that it raised.
        explained = {without_group(finding.owner.name) for finding in self._run.findings if finding.raised}
        wanted = (name for name in found if name not in explained and not settings.rules().ruling("order", [name], ()))
        return sorted(map(found.__getitem__, wanted), key=lambda victim: not settings.asks_about(victim.nodeid))

    def _explain(self, victims: list[Victim]) -> tuple[list[Cause], dict[str, str]]:
        """The causes, and for each other victim why it has none."""
        causes: list[Cause] = []
        reasons: dict[str, str] = {}
        while victims:
            victim, *victims = victims
            if stopped := self._replayer.obstacle:
                reasons[victim.nodeid] = f"was not replayed: {stopped}."
                continue
            more = f" ({len(victims)} more to go)" if victims else ""
            self._replayer.tell(f"replaying {victim.nodeid}, to see if its result depends on order{more}")
            try:
                causes.append(cause := CauseSearch(self._trials.run, victim).cause())
            except NoCause as reason:
                reasons[victim.nodeid] = str(reason)
                continue
            causes += others_with(cause, victims, self._trials.run)
            explained = {cause.victim for cause in causes}
            victims = [victim for victim in victims if victim not in explained]
        return causes, reasons

    def _note(self, cause: Cause) -> Finding:
        replay = self._trials.arguments(cause.parts, cause.victim)
        return note_of(cause, replay, self._replayer.command(replay), self._trials.patience(cause.victim))

    def _lines(self, notes: list[Finding], reasons: dict[str, str]) -> Iterator[str]:
        """One message for each cause, and one line for each reason."""
        settings = self._info.settings
        most = len(notes) + len(reasons) if settings.verbose else _NAMES_SHOWN
        for first, *others in grouped(notes, lambda note: (note.owner, note.subject)).values():
            also = first_few([note.victim for note in others], most, "\n")
            yield from ("", message(first.with_row("likewise", also), settings))
        yield ""
        for reason, nodeids in grouped(reasons, reasons.__getitem__).items():
            who = f"each of {counted(len(nodeids), 'test')}" if nodeids[1:] else nodeids[0]
            yield printable(f"torchguard: {who} {reason}")
            if nodeids[1:]:
                yield from (printable(f"    {line}") for line in first_few(nodeids, most, "\n").split("\n"))
