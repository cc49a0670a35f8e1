"""One object is one finding: grouping resources into the things that a user would name."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from pytest_torchguard.blame.heap import Walk, reached
from pytest_torchguard.model import Resource
from pytest_torchguard.system.source_files import RawFrame
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.handles import is_handle
from pytest_torchguard.tracking.tracked import Composite, Description, Hint, PartType, Tracked

_PART_NOUNS = {PartType.THREAD: "thread", PartType.MEMORY: "shared object", PartType.DESCRIPTOR: "descriptor"}


@dataclass(eq=False)
class Group:
    """The live resources of one object: a file alone, or a Pool's processes, threads and pipes."""

    parts: list[Tracked]
    composite: Composite | None = None
    #: The parts that are tensors waiting in the composite's buffers.
    buffered: list[Tracked] = field(default_factory=list)
    #: Whether a search found no Python object that holds it. None if no search was needed.
    unheld: bool | None = None
    #: The questions about it that a search or a wait gave up on, each with its limit. They go into its message.
    unchecked: dict[str, str] = field(default_factory=dict)
    #: For device memory: the group of the tensor whose gradient or graph it is, if that tensor has leaked too.
    kept_with: Group | None = None
    #: Set if its parts count only while they weigh this much together. See `sizes.py`.
    least_total: int | None = None

    @property
    def main_part(self) -> Tracked:
        """The part by which the group is reported."""
        return min(self.parts, key=lambda part: part.part_type)

    @property
    def kind(self) -> str:
        return reported_kind(self.main_part, self.composite)

    def counts(self, context: TrackerContext) -> bool:
        """False if nothing is left of it, if its kind is off, or if it was stopped and only its own pipes are left."""
        if not self.parts or self.kind in context.options.kinds_off:
            return False
        if self.least_total is not None:
            return sum(part.weight() for part in self.parts) >= self.least_total
        composite = self.composite
        stopped = composite and composite.type.keeps_pipes and composite.ref() is not None and not composite.running()
        return not (stopped and self.main_part.part_type >= PartType.MEMORY)

    def handles(self) -> set[Hashable]:
        part_type = self.main_part.part_type
        parts = self.parts if self.least_total is None else _heavier_half(self.parts)
        holdable = [part for part in parts if part.part_type == part_type and part.holdable]
        handles = {handle for part in holdable for handle in part.handles()}
        if self.composite and (instance := self.composite.ref()) is not None:
            # Names count too, because whoever has a shared memory segment's name can unlink it.
            return {id(instance), *(handle for handle in handles if is_handle(handle, "name"))}
        return handles

    def describe(self, context: TrackerContext) -> Leak | None:
        """None after a fault in one of its parts."""
        leak = Leak(self, self.kind, self.main_part.creation.stack)
        part_type, buffered = self.main_part.part_type, set(self.buffered)
        for part in self.parts:
            if (description := context.describe(part)) is None:
                return None
            leak.resources.append(Resource(leak.kind if part.part_type == part_type else part.kind, description.name))
            if part.part_type == part_type:
                leak.descriptions.append(self._as_part_of_composite(description, part_type))
            else:
                leak.other_parts.append("prefetched tensor" if part in buffered else _PART_NOUNS[part.part_type])
        if self.least_total is not None:
            leak.resources = list(dict.fromkeys(leak.resources))  # ten thousand tensors all have one name
        return leak

    def _as_part_of_composite(self, description: Description, part_type: PartType) -> Description:
        """Say "2 Pool workers", not "2 processes", and give the fix for the whole Pool."""
        if self.composite is None:
            return description
        whole = self.composite.type
        with_its_fix = description._replace(subject=whole.subject, fix=description.fix or whole.fix)
        if part_type is PartType.PROCESS and not whole.plain_processes:
            return with_its_fix._replace(noun=whole.process_noun or description.noun)
        if part_type is PartType.THREAD and whole.thread_noun:
            return with_its_fix._replace(noun=whole.thread_noun)
        if part_type is PartType.DESCRIPTOR:
            warn_reason = whole.leftover_warn_reason if self.composite.ref() is None else ""
            details = (("part of", whole.title),)
            return with_its_fix._replace(details=details, warn_reason=warn_reason or description.warn_reason)
        return description


@dataclass(eq=False)
class Leak:
    """A group as it was described at one moment, so that it can be reported even after it has gone."""

    group: Group
    kind: str
    stack: tuple[RawFrame, ...]
    #: The descriptions of the parts that have the main part's type, and a noun for each other part.
    descriptions: list[Description] = field(default_factory=list)
    other_parts: list[str] = field(default_factory=list)
    resources: list[Resource] = field(default_factory=list)
    #: Set if it is gone by now, but only because we ran a collection or dropped the test's `self`.
    ended_by: Literal["collection", "dropping self"] | None = None
    #: If one is set, the leak is unproven for that reason. See `proof.py`.
    warn_reason: str = ""
    note_reason: str = ""

    @property
    def needs_holder(self) -> bool:
        return all(each.unheld_reason for each in self.descriptions)


def reported_kind(part: Tracked, composite: Composite | None) -> str:
    """A loader's worker is reported under the loader's kind, and not as a process."""
    return composite.type.kind if composite and part.part_type is PartType.PROCESS else part.kind


def note_if_given_up(walk: Walk, groups: Iterable[Group], question: str = "what keeps it") -> None:
    """What a walk has not found in these groups is then no answer to the question."""
    for group in groups if walk.gave_up else ():
        group.unchecked[question] = f"the search stops after {walk.limit:,} objects"


def _heavier_half(largest_first: list[Tracked]) -> list[Tracked]:
    """The parts whose holder is worth naming. Whatever holds only a scrap is not."""
    totals = list(itertools.accumulate(part.weight() for part in largest_first))
    return largest_first[: bisect.bisect_right(totals, totals[-1] / 2) + 1]


def group_parts(tracked: list[Tracked], context: TrackerContext, *, everything: bool = False) -> list[Group]:
    """The groups of those resources that are alive. Unless `everything`, only groups that count and are unreported."""
    tracked = context.alive(item for item in tracked if not isinstance(item, Hint))
    objects = [Group([item]) for item in tracked if item.part_type is PartType.OBJECT]
    composites: dict[Composite, Group] = {}
    loose: list[Group] = []
    for item in tracked:
        if item.part_type is PartType.OBJECT:
            continue
        if claimant := next((group for group in objects if group.parts[0].claims(item)), None):
            claimant.parts.append(item)
        elif composite := item.creation.composite:
            composites.setdefault(composite, Group([], composite)).parts.append(item)
        else:
            loose.append(Group([item]))
    for composite, group in composites.items():
        if composite.type.buffers:
            loose = _claim_buffered(group, composite, loose)
    if everything:
        return [*objects, *composites.values(), *loose]
    unreported = [group for composite, group in composites.items() if not composite.reported]
    return [group for group in (*objects, *unreported, *loose) if group.counts(context)]


def _claim_buffered(group: Group, composite: Composite, loose: list[Group]) -> list[Group]:
    """Add the tensors that wait inside a loader to its group. Returns the other loose groups."""
    tensors = {each: each.handles() for each in loose if each.main_part.part_type is PartType.MEMORY}
    buffers = [composite.attributes().get(name) for name in composite.type.buffers]
    found = reached(buffers, set().union(*tensors.values()))
    claimed = {each: each.main_part for each, handles in tensors.items() if handles & found}
    group.buffered = list(claimed.values())
    group.parts += group.buffered
    return [each for each in loose if each not in claimed]
