"""Where the leaks of one line are kept, and how many each place has. The baseline compares those counts."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pytest_torchguard.blame.caches import cache_slot, is_older
from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import Holder, find_holders, holders_of_each
from pytest_torchguard.blame.leaks import Leak
from pytest_torchguard.heap.handles import name_of
from pytest_torchguard.heap.paths import ReferencePath, is_container
from pytest_torchguard.masking import masked
from pytest_torchguard.model import CacheSlot, Count, Keeper
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope


class Kept(NamedTuple):
    """Unlike a `Holder`, it refers to none of the test's objects."""

    #: That of each leak. One line may fill several, as with `shard("train")` and `shard("test")`.
    slots: list[CacheSlot | None]
    #: The nearest first.
    paths: Sequence[ReferencePath] = ()
    may_be_more: bool = False
    #: These two are of the first path.
    package: str = ""
    keeper: Keeper | None = None


def what_keeps(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> Kept:
    groups = [leak.group for leak in leaks]
    holders, may_be_more = ([], False) if leaks[0].held is False else find_holders(groups, context)
    in_a_child = any(each.process for leak in leaks for each in leak.descriptions)  # its caches end with it
    slots: list[CacheSlot | None] = [None] * len(leaks) if in_a_child else _slots(groups, holders, scope, context)
    if not holders:
        return Kept(slots)
    package = holders[0].module.partition(".")[0]
    return Kept(slots, [holder.path for holder in holders], may_be_more, package, _keeper(holders[0], context))


def _keeper(holder: Holder, context: TrackerContext) -> Keeper | None:
    path = f"{holder.module}."
    for step in holder.steps:
        path += step.text
        if not (is_container(step.target) or type(step.target) is tuple or is_older(step.target, context)):
            return Keeper(masked(path), name_of(type(step.target)))
    return None


def _slots(
    groups: list[Group], holders: list[Holder], scope: OwnerScope, context: TrackerContext
) -> list[CacheSlot | None]:
    holders_of = holders_of_each(groups, holders, context)
    slots: list[CacheSlot | None] = []
    uncached: dict[object, CacheSlot | None] = {}  # one look is enough for all leaks with such a stack
    for group in groups:
        if (stack := group.main_part.creation.stack) in uncached:
            slots.append(uncached[stack])
            continue
        slots.append(slot := cache_slot(group, holders_of(group), scope, context))
        if not (slot and slot.sort == "cache"):
            uncached[stack] = slot
    return slots


def counts_of(leaks: list[Leak], slots: list[CacheSlot | None]) -> tuple[Count, ...]:
    """In a measure that is the same on every machine."""
    things: dict[tuple[bool, CacheSlot | None], set[Hashable]] = collections.defaultdict(set)
    first_slots: dict[object, CacheSlot] = {}
    for leak, slot in zip(leaks, slots, strict=True):
        if (thing := _counted_as(leak.group)) is None and slot:  # each tensor of a model has a path of its own
            slot = first_slots.setdefault((slot.key, slot.sort), slot)
        things[leak.verdict.severity != "fail", slot].add(thing)
    return tuple(Count(len(each), only_warns, slot) for (only_warns, slot), each in things.items())


def _counted_as(group: Group) -> Hashable:
    creation = group.main_part.creation
    # How many a fixture gains from its tests, or from its own threads, depends on which tests run.
    if creation.scope.owner.type == "fixture" and (creation.handed_over or creation.thread):
        return None
    return group.composite or group.main_part.counted_as()  # a pool is one, however many cores there are
