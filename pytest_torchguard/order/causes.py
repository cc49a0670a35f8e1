"""From a victim to its cause, or to the reason why there is none to name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pytest_torchguard.model import Owner, counted, file_of
from pytest_torchguard.order.endings import IS_NOT_COLLECTED, PASSES, in_words
from pytest_torchguard.order.probes import FEWEST_BLOCKS, Probes, affordable_runs, repeats
from pytest_torchguard.order.proof import Evidence, confirm, without
from pytest_torchguard.order.trials import Plan, RunTrial, names_of
from pytest_torchguard.order.victims import Victim
from pytest_torchguard.replay.replayer import CannotReplay
from pytest_torchguard.replay.search import MOST_CULPRITS, Search, some_of

_TRIES_WITH_EVERYTHING = 2


class NoCause(Exception):
    """The argument says why, after the victim's name."""


@dataclass
class Cause:
    victim: Victim
    #: The imports and tests that are needed together.
    parts: list[Owner]
    evidence: Evidence
    #: How long the victim takes without them.
    seconds: float
    #: If the only test is needed just for the wider fixtures that it sets up: those, by their arguments' names.
    fixtures: Mapping[str, Owner] | None = None
    #: How many other victims were in the replays that confirmed it.
    beside: int = 0


class CauseSearch:
    def __init__(self, run: RunTrial, victim: Victim) -> None:
        self._run = run
        self._victim = victim
        self._search = Search(self._ends_as_in_the_run)
        self._probes: Probes | None = None
        self._alone, self._seconds = "", 0.0
        #: Why the victim did not run in the search's latest replay, if it did not.
        self._problem = ""
        #: The latest parts that were to be confirmed.
        self._latest: tuple[list[Owner], Evidence] = [], Evidence.after("", 0, [])

    def cause(self) -> Cause:
        """Raises `NoCause`."""
        try:
            self._run_alone()
            cause = self._guessed() or self._searched()
        except CannotReplay as reason:
            raise NoCause(f"has no proven cause: {reason}.{self._so_far()}") from None
        try:
            return self._in_a_fixture(cause) or cause
        except CannotReplay:
            return cause

    def _run_alone(self) -> None:
        """Twice, to learn whether it can run many times in one process, and how long that takes."""
        victim = self._victim
        trial = self._run(Plan("alone", [victim], sequence=[victim.nodeid] * 2))
        endings = trial.endings[victim]
        if not endings or (endings == [IS_NOT_COLLECTED] and not victim.earlier):
            raise NoCause(f"could not be replayed: {trial.problem}.")
        self._alone, self._seconds, self._problem = endings[0], trial.seconds, trial.problem
        if self._alone == victim.ending:
            raise NoCause(f"{in_words(victim.ending)} alone too. A file that an earlier test left would look the same.")
        if endings == [self._alone] * 2 and (runs := affordable_runs(victim, trial.seconds)) >= FEWEST_BLOCKS:
            self._probes = Probes(self._run, victim, runs)

    def _guessed(self) -> Cause | None:
        if (probes := self._probes) is None:
            return None
        for parts in probes.guesses():
            if cause := self._confirmed(parts, probes.controls if len(parts) == 1 else 0):
                return cause
        return None

    def _searched(self) -> Cause:
        victim, search = self._victim, self._search
        everything = victim.earlier
        own_file = [part for part in everything if file_of(part.name) == file_of(victim.nodeid)]
        likely = (self._probes and self._probes.fewest) or own_file
        if 0 < len(likely) < len(everything) and search.breaks(likely):
            everything = likely
        elif not search.breaks(everything, _TRIES_WITH_EVERYTHING):
            verb = "pass" if victim.ending == PASSES else "fail that way"
            raise NoCause(
                f"could not be replayed: {self._problem}."
                if self._problem
                else f"did not {verb} again in the same order. It may be flaky, or depend on another process."
            )
        parts = search.one_culprit(everything) or search.culprits(everything)
        if parts is None:
            raise NoCause(f"comes and goes, or needs over {MOST_CULPRITS} tests together.{self._so_far()}")
        if cause := self._confirmed(parts):
            return cause
        raise NoCause(f"comes and goes, so that no cause could be confirmed.{self._so_far()}")

    def _ends_as_in_the_run(self, parts: list[Owner]) -> bool:
        trial = self._run(Plan(f"after {names_of(parts)}", [self._victim], parts))
        self._problem = trial.problem
        return trial.shows(self._victim)

    def _confirmed(self, parts: list[Owner], controls: int = 0) -> Cause | None:
        """The parts, less those that turn out to be needless."""
        victim = self._victim
        while parts:
            self._latest = parts, (evidence := Evidence.after(self._alone, controls, parts))
            confirm(self._run, parts, {victim: evidence})
            if evidence.needless is None:
                return Cause(victim, parts, evidence, self._seconds) if evidence.is_proof else None
            parts, controls = without(parts, evidence.needless, victim), 0
        return None

    def _in_a_fixture(self, cause: Cause) -> Cause | None:
        """Whether it is enough that the test sets up some of its wider fixtures, with its own code left out."""
        victim, fixtures = self._victim, cause.evidence.observations.fixtures

        def is_enough(names: list[str]) -> bool:
            plan = Plan(f"after setting up {counted(len(names), 'fixture')}", [victim], cause.parts, fixtures=names)
            return self._run(plan).shows(victim)

        search = Search(is_enough)
        if cause.parts[1:] or not (fixtures and search.breaks([*fixtures])):
            return None
        names = search.culprits([*fixtures]) or [*fixtures]
        evidence = Evidence(self._alone, cause.evidence.controls)
        confirm(self._run, cause.parts, {victim: evidence}, names)
        needed = {name: fixtures[name] for name in names}
        return replace(cause, evidence=evidence, fixtures=needed) if evidence.is_proof else None

    def _so_far(self) -> str:
        parts, evidence = self._latest
        shown = [*self._search.broken, self._probes.fewest if self._probes else [], parts if evidence.shown else []]
        fewest = min(filter(None, shown), key=len, default=self._victim.earlier)
        tests = [part.name for part in fewest if part.type == "test"]
        names = some_of(tests) or f"the import of {some_of([part.name for part in fewest], 'file')}"
        return f" The fewest so far: {names}." if fewest else ""


def others_with(cause: Cause, victims: list[Victim], run: RunTrial) -> list[Cause]:
    """For those of the victims that have the same cause. They share their replays."""
    victims = [victim for victim in victims if victim.in_order(cause.parts) == cause.parts]
    found: dict[Victim, Evidence] = {}
    with contextlib.suppress(CannotReplay):
        for victim, how, controls in _without_the_cause(cause, victims, run) if victims else ():
            found[victim] = Evidence.after(how, controls, cause.parts)
        confirm(run, cause.parts, found, cause.fixtures)
    return [
        replace(cause, victim=victim, evidence=evidence, beside=len(found) - 1)
        for victim, evidence in found.items()
        if evidence.is_proof
    ]


def _without_the_cause(cause: Cause, victims: list[Victim], run: RunTrial) -> Iterator[tuple[Victim, str, int]]:
    """Each that ends otherwise than in the run: how, and how often.

    If the cause is one test, it runs next, and then the victims once more. A result that changes just then, within one
    process, spares most replays without that test.
    """
    nodeids, what = [victim.nodeid for victim in victims], f"{counted(len(victims), 'other victim')} without that cause"
    plan, rounds = Plan(what, victims), 0
    if [part.type for part in cause.parts] == ["test"]:
        seconds = sum(max(victim.history.tests[victim.nodeid], cause.seconds) for victim in victims)
        rounds = repeats(affordable_runs(cause.victim, seconds))
        sequence = [*nodeids * rounds, cause.parts[0].name, *nodeids]
        plan = Plan(f"{what}, and then with it", victims, cause.parts, sequence, cause.fixtures)
    for victim, endings in run(plan).endings.items():
        if endings and endings[0] != victim.ending:
            changes_then = victim.ending in endings and endings.index(victim.ending) == rounds
            yield victim, endings[0], rounds * changes_then
