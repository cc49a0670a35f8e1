"""Which object holds a file or socket that native code has opened?

We can't see inside an extension's object, such as an lmdb environment. But if such an object is new, and a
descriptor is new too, the one most likely holds the other. So the old ones are remembered.
"""

from collections.abc import Hashable, Iterable

from pytest_torchguard.blame.heap import Walk
from pytest_torchguard.blame.roots import user_globals, walk_from
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.handles import ANY_NATIVE_OBJECT, native_handle

_MOST_STEPS = 300_000
_CHECK = "blame"


def native_objects(roots: Iterable[object]) -> set[Hashable]:
    """The handles of the native objects that the roots hold."""
    return {native_handle(item) for _, item in Walk({ANY_NATIVE_OBJECT}, _MOST_STEPS, class_data=False).matches(roots)}


def new_in_user_globals(context: TrackerContext) -> set[Hashable]:
    place = user_globals(context.sources)
    found = walk_from(place, {ANY_NATIVE_OBJECT}, _MOST_STEPS).matches(root.value for root in place)
    return {native_handle(item) for _, item in found} - context.old_native_objects


def remember_as_old(roots: Iterable[object], context: TrackerContext) -> None:
    with context.faults.contained(_CHECK):
        context.old_native_objects |= native_objects(roots)


def remember_user_globals(context: TrackerContext) -> None:
    with context.faults.contained(_CHECK):
        context.old_native_objects |= new_in_user_globals(context)
