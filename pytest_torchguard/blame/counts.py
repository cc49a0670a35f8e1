"""How much a finding is, in a measure that is the same on every machine. The baseline compares that."""

import collections
from collections.abc import Hashable

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.model import CacheSlot, Count


def counts_of(groups: list[Group], slots: list[CacheSlot | None], warnings: list[bool]) -> tuple[Count, ...]:
    """For the groups of one line, each with its slot and with whether it only warns."""
    things: dict[tuple[bool, CacheSlot | None], set[Hashable]] = collections.defaultdict(set)
    first_slots: dict[object, CacheSlot] = {}
    for group, slot, only_warns in zip(groups, slots, warnings, strict=True):
        if (thing := _counted_as(group)) is None and slot:  # each tensor of a model has a path of its own
            slot = first_slots.setdefault((slot.key, slot.sort), slot)
        things[only_warns, slot].add(thing)
    return tuple(Count(len(each), only_warns, slot) for (only_warns, slot), each in things.items())


def _counted_as(group: Group) -> Hashable:
    creation = group.main_part.creation
    # How many a fixture gains from its tests, or from its own threads, depends on which tests run.
    if creation.scope.owner.type == "fixture" and (creation.handed_over or creation.thread):
        return None
    return group.composite or group.main_part.counted_as()  # a pool is one, however many cores there are
