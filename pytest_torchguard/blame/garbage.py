"""Collecting garbage, and telling when a full collection can't release a leak. It is most of what a leak costs."""

import gc
import weakref

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import chains_to
from pytest_torchguard.heap import roots
from pytest_torchguard.heap.handles import class_attributes, each_has_one_holder, is_a, is_handle
from pytest_torchguard.heap.walk import Walk
from pytest_torchguard.tracking.context import YOUNG, TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope, PartType


def is_all_young(scope: OwnerScope) -> bool:
    """Whether all that its owner has made is still in the young generations."""
    return scope.gc_stats[YOUNG:] == gc.get_stats()[YOUNG:]


def only_globals_hold(groups: list[Group], context: TrackerContext) -> bool:
    """Whether a global of the user's leads to each, and nothing else refers to it, not even garbage.

    A path alone is not enough: the `__del__` of some garbage may close a file that a global list still has.
    """
    if any(group.least_total is not None for group in groups):
        return False  # a part of the total may be garbage
    if any(group.composite and group.main_part.part_type is not PartType.PROCESS for group in groups):
        return False  # the object may have let go of the part
    place = roots.user_globals(context.sources)
    if any(_sets_finalizers(root.value) for root in place):
        return False  # they can name any global
    # Several objects can wrap one descriptor, and only one of them closes it.
    chains = chains_to(groups, place, context, Walk.nearby, lambda handle, _: not is_handle(handle, "descriptor"))
    if len(chains) < len(groups):
        return False
    links = list({id(link): link for chain in chains.values() for link in chain[1:] or chain}.values())
    del chains, place
    return each_has_one_holder(links)


def _sets_finalizers(value: object) -> bool:
    members = class_attributes(value if is_a(value, type) else type(value))  # type: ignore[arg-type]
    return value is weakref or "__del__" in members or members.get("__module__") in ("weakref", "_weakrefset")
