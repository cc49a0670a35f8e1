"""What keeps a leak alive: the paths to it from a global or from a thread."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.heap import roots
from pytest_torchguard.heap.handles import is_handle
from pytest_torchguard.heap.paths import ReferencePath, Step, follow, is_container, reference_path
from pytest_torchguard.heap.roots import Root
from pytest_torchguard.heap.tensors import GRAPH
from pytest_torchguard.heap.walk import NEWEST, Match, Walk
from pytest_torchguard.model import Frame, grouped
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import PartType

#: How many more objects a search visits once it has found a first holder.
MORE_STEPS = 20_000
#: How many chains are put into words at most. Most turn out to pass through the same container.
_MOST_CHAINS = 20
SEQUENCES = (list, set, collections.deque)


class Holder(NamedTuple):
    path: ReferencePath
    #: From the global's own name on, or empty if a thread holds it. They keep the leak alive, so don't store them.
    steps: tuple[Step, ...]
    #: The module whose global that is.
    module: str


def by_exact_handle(groups: Iterable[Group], context: TrackerContext) -> dict[Hashable, list[Group]]:
    """Without the handles that are reason enough to excuse a test, but too vague to print as a fact."""
    groups_of = collections.defaultdict(list)
    for group in groups:
        for handle in group.handles(context):
            if not is_handle(handle, "number", "name", *GRAPH):
                groups_of[handle].append(group)
    return groups_of


def chains_to(
    groups: list[Group],
    place: list[Root],
    context: TrackerContext,
    search: Callable[[Walk, Iterable[object]], Iterator[Match]] = Walk.matches,
    counts: Callable[[Hashable, list[object]], bool] | None = None,
) -> dict[Group, list[object]]:
    """For each group that the place leads to, the objects on the way. `counts` can refuse a handle or a chain."""
    groups_of = by_exact_handle(groups, context)
    chains: dict[Group, list[object]] = {}
    walk = roots.walk_from(place, groups_of)
    for handle, item in search(walk, (root.value for root in place)) if groups_of else ():
        new = [group for group in groups_of[handle] if group not in chains]
        if new and (chain := walk.chain_to(item)) and (counts is None or counts(handle, chain)):
            chains |= dict.fromkeys(new, chain)
        if len(chains) == len(groups):
            break
    return chains


def likely_places(group: Group, sources: SourceFiles) -> Iterator[list[Root]]:
    yield roots.user_globals(sources)
    if group.main_part.part_type is not PartType.THREAD:
        yield roots.own_locals(sources) + roots.thread_locals(sources)
    libraries = roots.globals_of_libraries_in(group.main_part.creation.stack, sources)
    yield roots.registries(sources) + libraries + roots.signal_handlers()


def find_holders(
    groups: list[Group], context: TrackerContext, more_steps: int = MORE_STEPS
) -> tuple[list[Holder], bool]:
    """Each thing that must let go of these groups, the nearest first, and whether there may be more."""
    wanted = by_exact_handle(groups, context)
    for place, walk, matches in _searches(groups[0], set(wanted), context) if wanted else ():
        found: dict[Hashable, object] = {}
        for handle, item in matches:
            walk.steps_left, found[handle] = min(walk.steps_left, more_steps), item
            # One item of a list stands for all. The others would cost more with each leak that the list has gained.
            for link in walk.chain_to(item):
                if type(link) in SEQUENCES or (type(link) is dict and len(link) > NEWEST):
                    walk.pass_over(link)
        if found:
            found |= dict(walk.in_large_containers())
            return _in_words(_chains(list(found.values()), walk), place), walk.steps_left < 0
    return [], False


def holders_of_each(
    groups: list[Group], holders: list[Holder], context: TrackerContext
) -> Callable[[Group], list[Holder]]:
    """`holders` are those of all the groups. One walk from each of their globals saves a search for each group."""
    if len(groups) == 1 or not holders:
        return lambda group: holders
    starts = {(each.module, each.steps[0].text): each.steps[0].target for each in holders if each.steps}
    places = [[Root(*name, value)] for name, value in starts.items()]
    walks = [(place, chains_to(groups, place, context)) for place in places]

    def holders_of(group: Group) -> list[Holder]:
        found = [each for place, chains in walks if group in chains for each in _in_words([chains[group]], place)]
        return found or find_holders([group], context, more_steps=0)[0]

    return holders_of


def _searches(
    group: Group, wanted: set[Hashable], context: TrackerContext
) -> Iterator[tuple[list[Root], Walk, Iterator[Match]]]:
    """The cheap ones first: torch alone has hundreds of thousands of globals, and the user's data may be larger."""
    sources, part, begun = context.sources, group.main_part, []
    for place in likely_places(group, sources):
        begun.append((place, walk := roots.walk_from(place, wanted)))
        yield place, walk, walk.nearby(root.value for root in place)
    # A bare thread, process or descriptor needs nothing to keep it alive, so a long search would mostly be in vain.
    if part.part_type in (PartType.THREAD, PartType.PROCESS) and not group.is_running(context):
        return
    if any(is_handle(handle, "number") for handle in group.handles(context)):
        return
    yield from ((place, walk, walk.in_large_containers()) for place, walk in begun)
    # These take up to a second. A line that leaks in many tests has them only until they have been in vain.
    line, in_vain = (group.kind, sources.origin(part.creation.stack)), context.shared(_searched_in_vain)
    if line in in_vain:
        return
    for globals_of in (roots.library_globals,) if part.native else (roots.library_globals, roots.torch_globals):
        walk = roots.walk_from(place := globals_of(sources), wanted)
        yield place, walk, walk.matches(root.value for root in place)
    in_vain.update([line] if line[1] else ())


def _searched_in_vain(context: TrackerContext) -> set[tuple[str, Frame | None]]:
    return set()


def _chains(items: list[object], walk: Walk) -> Iterator[list[object]]:
    """The shortest chain to each item, and then each other way into one of that chain's objects."""
    shortest: dict[int, list[object]] = {}
    for chain in map(walk.chain_to, items):
        if not any(id(link) in shortest for link in chain):  # one item of a list stands for all
            shortest[id(next((link for link in chain if type(link) in SEQUENCES), chain[-1]))] = chain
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
    names = grouped(place, lambda root: id(root.value))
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
            holders.setdefault(path.container, Holder(path, from_global, root.module))
    return list(holders.values())
