"""Which tensor keeps a block of device memory? A block that none keeps is no proof of a leak.

torch itself keeps blocks for reuse, both in native code and in its compile caches. So a search starts only from the
objects of the user and of libraries.
"""

import contextvars
from collections.abc import Hashable, Iterator

from pytest_torchguard.blame import roots
from pytest_torchguard.blame.groups import Group, Leak, note_if_given_up
from pytest_torchguard.blame.heap import Walk, reached
from pytest_torchguard.blame.roots import Root
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.tracking.tensors import GRAPH, all_tensors

_MOST_STEPS = 5_000_000
#: The modules of torch and of the standard library that keep objects for their callers, such as global hooks.
_REGISTRIES = ("torch", "torch.nn.modules.module", "torch.optim.optimizer", "torch.library", "logging", "weakref")
_WITH_ITS_GRAPH = "counted", "with what hangs on the tensor, such as its gradient and its autograd graph"


def find_tensors(groups: list[Group], sources: SourceFiles) -> None:
    """Set `unheld` on each group, and `kept_with` on all but the first that one tensor keeps."""
    missing = {handle: group for group in groups for handle in group.handles() if handle != GRAPH}
    walk = Walk({*missing, GRAPH}, _MOST_STEPS, class_data=True)
    first_of_tensor: dict[int, Group] = {}
    held: set[Group] = set()
    with_unseen_graph = None
    for handle, item in (match for place in _places(groups[0], missing, sources) for match in walk.matches(place)):
        tensor = id(walk.outermost_tensor(item))
        if handle == GRAPH:
            with_unseen_graph = first_of_tensor.get(tensor)
        elif (group := missing.pop(handle, None)) and group not in held:
            held.add(group)
            first = first_of_tensor.setdefault(tensor, group)
            group.kept_with = None if first is group else first
            if not missing:
                break
    for group in groups:
        if group not in held and GRAPH in group.handles():
            group.kept_with = with_unseen_graph
        group.unheld = group not in held and group.kept_with is None
    note_if_given_up(walk, [group for group in groups if group.unheld])


def _places(group: Group, missing: dict[Hashable, Group], sources: SourceFiles) -> Iterator[list[object]]:
    """The likely places first."""
    yield _values(roots.user_globals(sources))
    yield [*roots.own_locals(sources), *_values(roots.thread_locals(sources)), contextvars.copy_context()]
    # Most often no tensor has it at all, as with a workspace. That is far quicker to find out than the rest.
    if reached(all_tensors(), set(missing), _MOST_STEPS):
        yield _values(roots.globals_of(_REGISTRIES, sources))
        yield _values(roots.globals_of_libraries_in(group.main_part.creation.stack, sources))
        yield _values(roots.library_globals(sources))


def _values(place: list[Root]) -> list[object]:
    return [root.value for root in place]


def join_by_tensor(leaks: list[Leak]) -> list[Leak]:
    """One leak for each tensor, with all the blocks that it keeps."""
    by_group = {leak.group: leak for leak in leaks}
    joined: dict[Leak, list[Leak]] = {}
    for leak in leaks:
        if leak.ended_by is None and leak.group.kept_with in by_group:
            joined.setdefault(by_group[leak.group.kept_with], []).append(leak)
    for first, others in joined.items():
        for other in others:
            first.group.parts += other.group.parts
            first.descriptions += other.descriptions
            first.resources += other.resources
            del by_group[other.group]
        main = first.descriptions[0]
        first.descriptions[0] = main._replace(details=(_WITH_ITS_GRAPH, *main.details))
    return [leak for leak in leaks if leak.group in by_group]
