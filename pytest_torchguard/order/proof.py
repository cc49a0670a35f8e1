"""Confirming a cause in fresh interpreters: with it the victims end as in the run, and without any part of it not."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_torchguard.model import Owner, file_of
from pytest_torchguard.order.changes import Observations
from pytest_torchguard.order.trials import Plan, RunTrial, names_of
from pytest_torchguard.order.victims import Victim

#: A cause is confirmed once a test that fails by chance would give such results less often than this.
#: Four replays with the cause and four without are enough, and so are two with it after ten runs without.
_RISK = 1 / 60
#: For a victim that has ended both ways with the cause, and so is known to depend on chance.
_RISK_IF_FLAKY = 1 / 500
#: Whether each replay in turn has the cause. It is irregular, because some tests fail on every other run.
_TURNS = [turn == "+" for turn in "++-+--+-" * 4]


@dataclass
class Evidence:
    """For one victim and one cause."""

    #: How it ends without the cause.
    alone: str
    #: For each part, how often the victim has ended otherwise than in the run without it.
    controls: collections.Counter[Owner]
    #: The replays with the cause, and in how many of them it has ended as in the run.
    replays: int = 0
    shown: int = 0
    #: A part without which it has ended so too.
    needless: Owner | None = None
    observations: Observations = field(default_factory=Observations)

    @classmethod
    def after(cls, alone: str, controls: int, parts: list[Owner]) -> Evidence:
        """For a victim that has so far ended otherwise this often without the parts."""
        return cls(alone, collections.Counter(dict.fromkeys(parts, controls)))

    def is_needed(self, part: Owner) -> bool:
        """Fisher's exact test: how likely is it that all that ended as in the run were among those with the cause?"""
        risk = _RISK if self.shown == self.replays else _RISK_IF_FLAKY
        return math.comb(self.replays, self.shown) <= risk * math.comb(self.replays + self.controls[part], self.shown)

    @property
    def is_proof(self) -> bool:
        return self.needless is None and self.shown >= 2 and all(map(self.is_needed, self.controls))

    @property
    def is_open(self) -> bool:
        return not (self.is_proof or self.needless or self.replays - self.shown >= self.shown + 2)


def without(parts: Sequence[Owner], part: Owner, victim: Victim) -> list[Owner]:
    """The file of a test that is left out is still imported, or the test might be blamed for what that does."""
    rest = [each for each in parts if each != part]
    still_imported = part.type == "test" and all(file_of(each.name) != file_of(part.name) for each in rest)
    return victim.in_order([*rest, *[Owner("collection", file_of(part.name))] * still_imported])


def confirm(
    run: RunTrial, parts: list[Owner], found: Mapping[Victim, Evidence], fixtures: Collection[str] | None = None
) -> None:
    """Add to each victim's evidence until that is decided. What it has added stays if the budget runs out."""
    name = names_of(parts) if fixtures is None else f"setting up {' and '.join(fixtures)}"
    reads: set[tuple[str, str]] = set()
    for turn, with_cause in enumerate(_TURNS):
        # In two opposite orders no victim has the same others before it, so none of those is needed for its result.
        victims = [victim for victim in found if found[victim].is_open][:: -1 if turn % 2 else 1]
        if victims and with_cause:
            # The first replay tells what the victims read, and the second compares that too.
            compared = reads if turn == 1 else None
            trial = run(Plan(f"after {name}", victims, parts, fixtures=fixtures, traced=turn < 2, compared=compared))
            reads = trial.observations.reads
            for victim in victims:
                evidence = found[victim]
                # Tracing may make it fail in a third way, which says nothing.
                evidence.replays += turn >= 2 or trial.shows(victim) or evidence.alone in trial.endings[victim]
                evidence.shown += trial.shows(victim)
                evidence.observations = trial.observations if turn == 1 else evidence.observations
        elif victims:
            for part in parts:
                trial = run(Plan(f"without {names_of([part])}", victims, without(parts, part, victims[0])))
                for victim in victims:
                    found[victim].controls[part] += bool(trial.endings[victim])
                    found[victim].needless = part if trial.shows(victim) else found[victim].needless
                if all(found[victim].needless for victim in victims):
                    break
