"""Describing a group, and adding up what counts only by its total, as memory and disk space do."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_torchguard.blame.groups import Group, weights
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Frame, Resource, Rules, Ruling, Severity, grouped
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Composite, Description, PartType, Tracked


class Verdict(NamedTuple):
    """Before any rule."""

    severity: Severity
    #: Why it is less than a failure.
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Leak:
    """A group as it was described at one moment, so that it can be reported even after it has gone."""

    group: Group
    stack: tuple[Frame, ...]
    #: The descriptions of the parts that have the main part's type, and a noun for each other part.
    descriptions: list[Description]
    other_parts: list[str]
    resources: list[Resource]
    ruling: Ruling | None
    #: Whether a Python object was found to hold it. None unless it needs one to count as a leak. See `proof.py`.
    held: bool | None = None
    #: Further lines of its message.
    details: tuple[tuple[str, str], ...] = ()
    #: What a step has found out. If set, these replace the verdict and the fix of its description, and the search.
    judged: Verdict | None = None
    fix: str = ""
    holder: str = ""

    @property
    def verdict(self) -> Verdict:
        main = self.descriptions[0]
        if main.note_reason:
            return Verdict("note", main.note_reason)
        return self.judged or Verdict("warn" if main.warn_reason else "fail", main.warn_reason)

    @property
    def advice(self) -> str:
        main = self.descriptions[0]
        return self.fix or main.fix or KINDS[self.group.kind].advice[main.subject]

    def as_note(self, reason: str, fix: str = "") -> "Leak":
        return replace(self, judged=Verdict("note", reason), fix=fix or self.fix)

    @property
    def is_allowed(self) -> bool:
        return self.ruling is not None and self.ruling.action == "allow"


def describe(groups: Iterable[Group], rules: Rules, context: TrackerContext) -> list[Leak]:
    """A fault in a part's description leaves out only that part, or its group if it is the main part."""
    leaks = []
    for group in groups:
        main, descriptions, other_parts, resources = group.main_part, [], [], []
        for part in group.parts:
            if (description := context.ask(part, None, part.describe)) is None:
                continue
            if part is main or (part.part_type is main.part_type and not _only_serves(part)):
                descriptions.append(_as_part_of(group.composite, description, part.part_type))
            else:
                other_parts.append("prefetched tensor" if part in group.buffered else part.part_type.noun)
            resources.append(Resource(group.kind if part.part_type is main.part_type else part.kind, description.name))
        if descriptions and main.kind not in context.faults:
            stack = context.sources.frames(main.creation.stack)
            ruling = rules.ruling(group.kind, [name for kind, name in resources if kind == group.kind], stack)
            leaks.append(Leak(group, stack, descriptions, other_parts, resources, ruling))
    return leaks


def _only_serves(part: Tracked) -> bool:
    """Whether it is a thread of a pool, but none of its workers."""
    composite, stack = part.creation.composite, part.creation.stack
    starter = composite.type.starts_worker_threads if composite and part.part_type is PartType.THREAD else ""
    return bool(starter) and all(function != starter for _, _, function in stack)


def _as_part_of(composite: Composite | None, description: Description, part_type: PartType) -> Description:
    """Say "2 Pool workers", not "2 processes", and give the fix for the whole Pool."""
    if composite is None:
        return description
    whole = composite.type
    with_its_fix = description._replace(subject=whole.subject, fix=description.fix or whole.fix)
    if part_type is PartType.PROCESS and not whole.plain_processes:
        return with_its_fix._replace(noun=whole.process_noun or description.noun)
    if part_type is PartType.THREAD and whole.thread_noun:
        return with_its_fix._replace(noun=whole.thread_noun)
    if part_type is PartType.DESCRIPTOR:
        warn_reason = whole.leftover_warn_reason if composite.ref() is None else ""
        details = (("part of", whole.title),)
        return with_its_fix._replace(details=details, warn_reason=warn_reason or description.warn_reason)
    return description


def joined(leaks: list[Leak], least_total: int | None = None) -> Leak:
    """One leak with the parts of all these. The first is its main one."""
    return replace(
        leaks[0],
        group=Group((part for leak in leaks for part in leak.group.parts), least_total=least_total),
        descriptions=[each for leak in leaks for each in leak.descriptions],
        resources=[each for leak in leaks for each in leak.resources],
        ruling=next((leak.ruling for leak in leaks if leak.ruling), None),
    )


def _sort_of(group: Group) -> tuple[str, int | None]:
    return group.kind, group.main_part.least_total


def without_small_totals(groups: list[Group], context: TrackerContext) -> list[Group]:
    """Call this before any search, so that a few small files cost none."""
    totals: collections.Counter[tuple[str, int | None]] = collections.Counter()
    for group in groups:
        if group.main_part.least_total:
            totals[_sort_of(group)] += sum(weights(group.parts, context))
    return [group for group in groups if totals[_sort_of(group)] >= (group.main_part.least_total or 0)]


def add_up(leaks: list[Leak], context: TrackerContext, *, any_size: bool = False) -> list[Leak]:
    """Join all that has a `least_total` into one leak of each sort, the largest first. Drop it if it is too small."""
    to_add = (leak for leak in leaks if leak.group.main_part.least_total is not None)
    totals = [
        joined(sorted(same, key=lambda leak: -leak.descriptions[0].size), 0 if any_size else least_total)
        for (_, least_total), same in grouped(to_add, lambda leak: _sort_of(leak.group)).items()
    ]
    others = [leak for leak in leaks if leak.group.main_part.least_total is None]
    return others + [leak for leak in totals if leak.group.counts(context)]
