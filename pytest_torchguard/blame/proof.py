"""No failure without proof: what may be no leak at all is only a note.

Native code keeps descriptors, and torch keeps device memory, for reuse. Such a resource is a leak only if an object of
the user's or of a library's holds it.
"""

import gc
from collections.abc import Hashable, Iterator
from dataclasses import replace

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import SEQUENCES, by_exact_handle, chains_to, likely_places
from pytest_torchguard.blame.leaks import Leak, joined
from pytest_torchguard.blame.older import any_gained_a_native_object, is_running_by_itself, objects_that_made
from pytest_torchguard.heap import roots
from pytest_torchguard.heap.handles import is_handle
from pytest_torchguard.heap.roots import Root
from pytest_torchguard.heap.tensors import GRAPH, address_of, all_storages
from pytest_torchguard.model import grouped
from pytest_torchguard.system.source_files import is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope

_WITH_ITS_GRAPH = "counted", "with what hangs on the tensor, such as its gradient and its autograd graph"
_LEAVE_THE_POOL = "Leave it running: the library's later calls need it."
_IF_MEANT = "If that object is meant to keep it for later calls, do nothing. Otherwise stop or close the object."


def prove(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> list[Leak]:
    """Give each unproven leak the reason why it does not fail. Drop what torch is known to keep."""
    proven = []
    for leak in find_their_holders(leaks, context):
        if leak.held is not False:
            proven.append(_unless_reused(leak, context))
        elif not leak.descriptions[0].expected_if_unheld:
            proven.append(leak.as_note(leak.descriptions[0].unheld_reason))
    for unless in _unless_an_older_objects, _unless_an_older_threads, _unless_in_an_older_store:
        proven = unless(proven, scope, context)
    return proven


def find_their_holders(leaks: list[Leak], context: TrackerContext) -> list[Leak]:
    """Set `held` on those that need a holder. All that one tensor keeps becomes one leak."""
    undecided = (leak for leak in leaks if leak.held is None)
    doubtful = {leak.group: leak for leak in undecided if all(each.unheld_reason for each in leak.descriptions)}
    if not doubtful:
        return leaks
    holders = _holders(list(doubtful), context)
    held = (replace(doubtful[group], held=True) for group in holders)
    by_holder = grouped(held, lambda leak: holders[leak.group])
    unheld = (leak for group, leak in doubtful.items() if group not in holders)
    return [
        *(leak for leak in leaks if leak.group not in doubtful),
        *(
            same[0] if len(same) == 1 else replace(joined(same), details=(_WITH_ITS_GRAPH,))
            for same in by_holder.values()
        ),
        *(replace(leak, held=False, fix=leak.descriptions[0].unheld_fix) for leak in unheld),
    ]


def _holders(groups: list[Group], context: TrackerContext) -> dict[Group, object]:
    """The groups that are held, the nearest first. Those that one tensor keeps have the same value."""
    missing = by_exact_handle(groups, context)
    holders: dict[Group, object] = {}
    with_unseen_graph = None
    for place in _places(groups[0], missing, context):
        walk = roots.walk_from(place, {*missing, GRAPH})
        for handle, item in walk.matches(root.value for root in place):
            tensor = id(walk.outermost_tensor(item))
            if handle == GRAPH:
                with_unseen_graph = tensor
            for group in missing.pop(handle, ()):
                holders.setdefault(group, tensor if is_handle(handle, "address") else group)
            if len(holders) == len(groups):
                return holders
    if with_unseen_graph:
        holders |= {
            each: with_unseen_graph for each in groups if each not in holders and GRAPH in each.handles(context)
        }
    return holders


def _places(group: Group, missing: dict[Hashable, list[Group]], context: TrackerContext) -> Iterator[list[Root]]:
    """Not torch's own globals, which lead to its caches. None leads into a native object, such as atexit's list."""
    yield from likely_places(group, context.sources)
    # Most often no tensor has the memory at all, as with a workspace. That is far quicker to find out than the rest.
    if all(is_handle(handle, "address") for handle in missing):
        if not missing or not any(("address", address_of(each)) in missing for each in all_storages(gc.get_objects())):
            return
    yield roots.library_globals(context.sources)


def _unless_reused(leak: Leak, context: TrackerContext) -> Leak:
    """A pool is a note if a global of the library that made it holds it. A list does not count: it gains one a call."""
    group = leak.group
    if group.composite and group.composite.type.reusable and not leak.judged:
        place = roots.globals_of_libraries_in(group.main_part.creation.stack, context.sources)
        chain = chains_to([group], place, context).get(group)
        if chain and not any(type(link) in SEQUENCES for link in chain):
            return leak.as_note("the library that made it keeps it for later calls", _LEAVE_THE_POOL)
    return leak


def _unless_an_older_objects(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> list[Leak]:
    """It may be the one worker that the object keeps for all callers, or the test may have forgotten to stop it."""
    running = [leak.group for leak in leaks if is_running_by_itself(leak.group) and not leak.judged]
    made, reason = objects_that_made(running, scope, context), "an older object has started it, in a method of its own"
    return [leak.as_note(reason, _IF_MEANT) if leak.group in made else leak for leak in leaks]


def _unless_an_older_threads(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> list[Leak]:
    """An import's thread may have started workers for itself. Not if the owner's code asks, or a global has them."""
    doubtful = {
        leak.group
        for leak in leaks
        if not leak.judged and context.serves_anyone((creation := leak.group.main_part.creation).thread)
        if not any(is_inside(frame, scope.code) for frame in creation.stack)
    }
    doubtful -= chains_to(list(doubtful), roots.user_globals(context.sources), context).keys() if doubtful else set()
    reason = "a thread of an import has started it, perhaps for itself"
    return [leak.as_note(reason) if leak.group in doubtful else leak for leak in leaks]


def _unless_in_an_older_store(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> list[Leak]:
    """For the files that native code has opened unseen."""
    unseen = {leak for leak in leaks if leak.group.main_part.native and not (leak.stack or leak.held or leak.judged)}
    if not (unseen and any_gained_a_native_object(scope, context)):
        return leaks
    reason = "an older object has gained a native object, which may hold it"
    return [leak.as_note(reason, _IF_MEANT) if leak in unseen else leak for leak in leaks]
