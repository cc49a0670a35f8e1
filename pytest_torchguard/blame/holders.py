"""What keeps a leak alive: the paths to it from a global or from a thread."""

import collections
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from pytest_torchguard.blame import roots
from pytest_torchguard.blame.groups import Group, note_if_given_up
from pytest_torchguard.blame.heap import Walk
from pytest_torchguard.blame.paths import ReferencePath, Step, follow, is_container, reference_path
from pytest_torchguard.blame.roots import Root
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.tracking.handles import is_handle
from pytest_torchguard.tracking.tracked import PartType

#: How many objects a search visits at most in each place, and how many more once it has found a first holder.
_MOST_STEPS, _MORE_STEPS = 1_000_000, 20_000
#: How many chains are put into words at most. Most turn out to pass through the same container.
_MOST_CHAINS = 20
# Handles that are reason enough to excuse a test, but too vague to print as a fact.
_VAGUE = ("number", "name", "autograd graph")
_SEQUENCES = (list, set, collections.deque)


class Holder(NamedTuple):
    path: ReferencePath
    #: From the global's own name on, or empty if a thread holds it. They keep the leak alive, so don't store them.
    steps: tuple[Step, ...]


def exact_handles(group: Group) -> set[Hashable]:
    return {handle for handle in group.handles() if not is_handle(handle, *_VAGUE)}


def find_holders(groups: list[Group], sources: SourceFiles, *, only_first: bool = False) -> list[Holder]:
    """Each thing that must let go of these groups, the nearest first."""
    wanted = {handle for group in groups for handle in exact_handles(group)}
    return holders_of(groups[0], wanted, _roots_by_likelihood(groups[0], sources), 0 if only_first else _MORE_STEPS)


def holders_of(
    group: Group, wanted: Collection[Hashable], places: Iterable[list[Root]], more_steps: int = _MORE_STEPS
) -> list[Holder]:
    """The holders from the first of the places that has any. If the search gives up, that is noted on the group."""
    for place in places if wanted else ():
        walk, found = roots.walk_from(place, wanted, _MOST_STEPS), {}
        for handle, item in walk.matches(root.value for root in place):
            walk.steps_left = min(walk.steps_left, more_steps)
            found[handle] = item
        if found:
            if walk.gave_up and more_steps:
                group.unchecked["what else keeps it"] = f"the search stops after {more_steps:,} more objects"
            return _in_words(_chains(list(found.values()), walk), place)
        note_if_given_up(walk, [group])
    return []


def held_by_python(groups: list[Group], sources: SourceFiles) -> set[Group]:
    """Those that a global or a thread leads to."""
    return held_from(_roots_by_likelihood(groups[0], sources), groups)


def held_from(places: Iterable[list[Root]], groups: list[Group]) -> set[Group]:
    groups_of = collections.defaultdict(list)
    for group in groups:
        for handle in exact_handles(group):
            groups_of[handle].append(group)
    held: set[Group] = set()
    for place in places if groups_of else ():
        walk = roots.walk_from(place, groups_of, _MOST_STEPS)
        for handle, _ in walk.matches(root.value for root in place):
            held.update(groups_of[handle])
            if len(held) == len(groups):
                return held
        note_if_given_up(walk, set(groups) - held)
    return held


def kept_for_reuse(group: Group, sources: SourceFiles) -> bool:
    """Whether a global of the library that made it holds it. A list does not count: it keeps one for each call."""
    place = roots.globals_of_libraries_in(group.main_part.creation.stack, sources)
    walk = roots.walk_from(place, exact_handles(group), _MOST_STEPS)
    for _, item in walk.matches(root.value for root in place):
        return not any(type(link) in _SEQUENCES for link in walk.chain_to(item))
    note_if_given_up(walk, [group], "whether its library keeps it for reuse")
    return False


def _roots_by_likelihood(group: Group, sources: SourceFiles) -> Iterator[list[Root]]:
    """The likely places first, since torch alone has more globals than a search can visit."""
    part = group.main_part
    yield roots.user_globals(sources)
    if part.part_type is not PartType.THREAD:
        yield roots.thread_locals(sources)
    yield roots.globals_of(["logging"], sources) + roots.globals_of_libraries_in(part.creation.stack, sources)
    # A bare thread or process needs nothing to keep it alive, so the long search would mostly be in vain.
    if part.part_type not in (PartType.THREAD, PartType.PROCESS) or (group.composite and group.composite.running()):
        yield roots.library_globals(sources)
        if not part.native:
            yield roots.torch_globals(sources)


def _chains(items: list[object], walk: Walk) -> Iterator[list[object]]:
    """The shortest chain to each item, and then each other way into one of that chain's objects."""
    shortest: dict[int, list[object]] = {}
    for chain in map(walk.chain_to, items):
        if not any(id(link) in shortest for link in chain):  # one item of a list stands for all
            shortest[id(next((link for link in chain if type(link) in _SEQUENCES), chain[-1]))] = chain
    yield from shortest.values()
    for chain in shortest.values():
        first_container = next((index for index, link in enumerate(chain) if is_container(link)), -1)
        # Other ways into a container don't matter, because clearing the container ends them all.
        for index in range(first_container + 1, len(chain)):
            for parent in walk.other_parents.get(id(chain[index]), ()):
                start = [] if parent is None else walk.chain_to(parent)
                if not any(link is later for link in start for later in chain[index:]):  # else it is only a cycle
                    yield start + chain[index:]


def _in_words(chains: Iterable[list[object]], place: list[Root]) -> list[Holder]:
    names: dict[int, list[Root]] = collections.defaultdict(list)
    for root in place:
        names[id(root.value)].append(root)
    holders: dict[str, Holder] = {}
    for chain in itertools.islice(chains, _MOST_CHAINS):
        # Two variables that are the leak itself must both let go. One name that two modules share is only an import.
        starts: dict[str, Root] = {}
        for root in names[id(chain[0])][: None if len(chain) == 1 else 1]:
            starts.setdefault(root.variable, root)
        steps = tuple(follow(chain))
        for root in starts.values():
            path = reference_path(root.name, steps)
            from_global = (Step(root.variable, None, root.value), *steps) if root.module else ()
            holders.setdefault(path.container, Holder(path, from_global))
    return list(holders.values())
