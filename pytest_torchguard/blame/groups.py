"""One object is one finding: grouping resources into the things that a user would name."""

import bisect
import itertools
from collections.abc import Hashable, Iterable

from pytest_torchguard.heap.handles import is_handle
from pytest_torchguard.heap.walk import reached
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Composite, Hint, PartType, Tracked


class Group:
    """The live resources of one object: a file alone, or a Pool's processes, threads and pipes. It never changes."""

    def __init__(
        self,
        parts: Iterable[Tracked],
        composite: Composite | None = None,
        buffered: frozenset[Tracked] = frozenset(),
        least_total: int | None = None,
    ) -> None:
        self.parts = sorted(parts, key=lambda part: part.part_type)
        #: The part by which the group is reported.
        self.main_part = self.parts[0]
        self.composite = composite
        #: The parts that are tensors waiting in the composite's buffers.
        self.buffered = buffered
        #: Set if its parts count only while they weigh this much together. They are then the largest first.
        self.least_total = least_total
        # A loader's worker is reported under the loader's kind, and not as a process.
        has_workers = composite and self.main_part.part_type is PartType.PROCESS
        self.kind = (composite and has_workers and composite.type.kind) or self.main_part.kind

    def remaining(self, context: TrackerContext) -> "Group | None":
        """The same group if nothing of it has gone, and None if what is left does not count."""
        parts = context.alive(self.parts)
        if parts and len(parts) < len(self.parts):
            return Group(parts, self.composite, self.buffered, self.least_total).remaining(context)
        return self if parts and self.counts(context) else None

    def counts(self, context: TrackerContext) -> bool:
        """False if its kind is off, it goes by itself or is too small, or only a stopped object's pipes are left."""
        if self.kind in context.options.kinds_off or context.ask(self.main_part, False, self.main_part.goes_by_itself):
            return False
        if self.least_total is not None:
            return sum(weights(self.parts, context)) >= self.least_total
        if self.composite and self.composite.type.keeps_pipes and self.main_part.part_type >= PartType.MEMORY:
            return self.composite.ref() is None or self.is_running(context)
        return True

    def is_running(self, context: TrackerContext) -> bool:
        """Whether it is a composite that nobody has told to stop yet."""
        return self.composite is not None and context.ask(self.main_part, False, self.composite.running)

    def handles(self, context: TrackerContext) -> set[Hashable]:
        parts = self.parts
        if self.least_total is not None:  # whatever holds only a scrap is not worth naming
            totals = list(itertools.accumulate(weights(parts, context)))
            parts = parts[: bisect.bisect_right(totals, totals[-1] / 2) + 1]
        handles: set[Hashable] = set()
        for part in parts:
            if part.part_type is self.main_part.part_type and part.holdable:
                context.ask(part, None, lambda part: handles.update(part.handles()), part)
        if self.composite and (instance := self.composite.ref()) is not None:
            # Names count too, because whoever has a shared memory segment's name can unlink it.
            return {id(instance), *(handle for handle in handles if is_handle(handle, "name"))}
        return handles


def weights(parts: list[Tracked], context: TrackerContext) -> list[int]:
    return [context.ask(part, 0, lambda part: int(part.weight()), part) for part in parts]


def all_groups(tracked: Iterable[Tracked], context: TrackerContext) -> list[Group]:
    """The groups of those resources that are alive."""
    alive = context.alive(item for item in tracked if not isinstance(item, Hint))
    objects = {item: [item] for item in alive if item.part_type is PartType.OBJECT}
    claimants = [item for item in objects if type(item).claims is not Tracked.claims]
    composites: dict[Composite, list[Tracked]] = {}
    loose: list[Tracked] = []
    for item in (item for item in alive if item not in objects):
        if claimant := next((each for each in claimants if context.ask(each, False, each.claims, item)), None):
            objects[claimant].append(item)
        elif composite := item.creation.composite:
            composites.setdefault(composite, []).append(item)
        else:
            loose.append(item)
    groups = [Group(parts) for parts in objects.values()]
    for composite, parts in composites.items():
        buffered = _buffered_in(composite, loose, context) if composite.type.buffers else []
        groups.append(Group(parts + buffered, composite, frozenset(buffered)))
        loose = [item for item in loose if item not in groups[-1].buffered] if buffered else loose
    return groups + [Group([item]) for item in loose]


def group_parts(tracked: Iterable[Tracked], context: TrackerContext) -> list[Group]:
    """Those of `all_groups` that count, and have had no finding yet."""
    groups = all_groups(tracked, context)
    return [group for group in groups if group.counts(context) and not (group.composite and group.composite.reported)]


def _buffered_in(composite: Composite, loose: list[Tracked], context: TrackerContext) -> list[Tracked]:
    """The tensors that wait inside a loader."""
    tensors = {item: Group([item]).handles(context) for item in loose if item.part_type is PartType.MEMORY}
    buffers = [composite.attributes().get(name) for name in composite.type.buffers]
    found = reached(buffers, set().union(*tensors.values()))
    return [item for item, handles in tensors.items() if handles & found]
