"""Which object holds a file or socket that native code has opened?

We can't see inside an extension's object, such as an lmdb environment. But if such an object is new, and a
descriptor is new too, the one most likely holds the other. So the old ones are remembered.
"""

from collections.abc import Hashable, Iterable

from pytest_torchguard.blame.heap import Walk
from pytest_torchguard.blame.roots import user_globals
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.handles import ANY_NATIVE_OBJECT, native_handle

_MOST_STEPS = 300_000


def native_objects(roots: Iterable[object], *, class_data: bool = False) -> set[Hashable]:
    """The handles of the native objects that the roots hold."""
    walk = Walk({ANY_NATIVE_OBJECT}, _MOST_STEPS, class_data=class_data)
    return {native_handle(item) for _, item in walk.matches(roots)}


def new_in_user_globals(context: TrackerContext) -> set[Hashable]:
    found = native_objects((root.value for root in user_globals(context.sources)), class_data=True)
    return found - context.old_native_objects


def remember_as_old(roots: Iterable[object], context: TrackerContext) -> None:
    """Those in the user's globals, and those that the roots hold."""
    context.old_native_objects |= new_in_user_globals(context) | native_objects(roots)
