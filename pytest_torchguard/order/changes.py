"""What a replay has seen its culprits change, and which of that is shown first for a victim."""

from __future__ import annotations

import collections
import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchguard.model import Owner
from pytest_torchguard.system.log import Mailbox

_MOST_SHOWN = 5
#: So that one model's many weights leave room for other paths.
_MOST_FOR_ONE_VARIABLE = 2


class Rank(enum.IntEnum):
    """A lower one is shown first."""

    #: The victim's code uses it.
    USED = enum.auto()
    #: It acts on code that never names it, as a setting, a logger or a patch does.
    EVERYWHERE = enum.auto()
    #: Used too, but nearly every test changes it, as a random generator.
    COMMON = enum.auto()
    #: A library's code has read it for the victim. Most are mere caches, so it gives way to any that is `USED`.
    LIBRARY = enum.auto()
    PROJECT = enum.auto()
    HIDDEN = enum.auto()


#: A change's rank if the victim's code does not use it, and if it does.
Ranks = tuple[Rank, Rank]
IN_THE_PROJECT, EVERYWHERE = (Rank.PROJECT, Rank.USED), (Rank.EVERYWHERE, Rank.USED)
IF_USED, COMMON = (Rank.HIDDEN, Rank.USED), (Rank.HIDDEN, Rank.COMMON)
READ_BY_A_LIBRARY = Rank.LIBRARY, Rank.USED


class Change(NamedTuple):
    path: str
    text: str
    #: The variable at which the path begins, and the attributes and keys after it.
    names: tuple[str, ...]
    ranks: Ranks


@dataclass
class Observations:
    """A replay posts it as `observations` before the victims. Their `uses` and `reads` follow as they come."""

    changes: list[Change] = field(default_factory=list)
    #: For each victim, the names and strings in the project's code that it has run.
    uses: dict[str, set[str]] = field(default_factory=dict)
    #: The globals that libraries' code has read for the victims, each as a module and a name.
    reads: set[tuple[str, str]] = field(default_factory=set)
    #: The wider fixtures that the culprit has set up, by their arguments' names. Not those that the victim has too.
    fixtures: dict[str, Owner] = field(default_factory=dict)
    #: Why the comparison may have missed something. Empty if it has come to its end.
    fault: str = "the replay did not get that far"

    @classmethod
    def read(cls, mailbox: Mailbox) -> Observations:
        found: Observations = mailbox.last("observations") or cls()
        for victim, names in mailbox.read("uses"):
            found.uses.setdefault(victim, set()).update(names)
        found.reads.update(*mailbox.read("reads"))
        return found

    def changes_for(self, victim: str) -> list[str]:
        uses = self.uses.get(victim, set())

        def order(change: Change) -> tuple[Rank, float, int]:
            is_used = not uses.isdisjoint(change.names[:1] + change.names[-1:])
            share = sum(name in uses for name in change.names) / len(change.names) if is_used else 0
            return change.ranks[is_used], -share, len(change.names)

        ranks = {order(change)[0] for change in self.changes}
        hidden = (Rank.HIDDEN, Rank.LIBRARY) if Rank.USED in ranks else (Rank.HIDDEN,)
        lines: dict[str, tuple[bool, str]] = {}
        counts: collections.Counter[tuple[str, ...]] = collections.Counter()
        for change in sorted(self.changes, key=order):
            if order(change)[0] not in hidden and change.path not in lines:
                counts[variable := change.names[:1]] += 1
                lines[change.path] = counts[variable] > _MOST_FOR_ONE_VARIABLE, f"{change.path}: {change.text}"
        return [line for _, line in sorted(lines.values(), key=lambda each: each[0])[:_MOST_SHOWN]]
