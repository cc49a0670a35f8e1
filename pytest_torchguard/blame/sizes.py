"""Memory and disk space count by their total: all that an owner leaves is one finding, if it is large enough."""

import collections

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Tracked


def add_up(groups: list[Group], context: TrackerContext, *, any_size: bool = False) -> list[Group]:
    """Join the resources that have a `least_total` into one group, the largest first. Drop it if it is too small."""
    totals = []
    for (_, least_total), parts in _by_sort(groups).items():
        parts.sort(key=lambda part: -part.weight())
        totals.append(Group(parts, least_total=0 if any_size else least_total))
    others = [group for group in groups if group.main_part.least_total is None]
    return others + [group for group in totals if group.counts(context)]


def without_small_totals(groups: list[Group]) -> list[Group]:
    """Call this before any search for holders, so that a few small files cost none."""
    sorts = _by_sort(groups)
    small = {sort for sort, parts in sorts.items() if sum(part.weight() for part in parts) < sort[1]}
    return [group for group in groups if (group.main_part.kind, group.main_part.least_total) not in small]


def _by_sort(groups: list[Group]) -> dict[tuple[str, int], list[Tracked]]:
    sorts = collections.defaultdict(list)
    for group in groups:
        if (part := group.main_part).least_total is not None:
            sorts[part.kind, part.least_total].append(part)
    return sorts
