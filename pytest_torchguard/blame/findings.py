"""Putting leaks into words. Each finding is worded here, once, and carries its fix and what keeps it alive."""

import collections
import itertools
from dataclasses import replace
from typing import NamedTuple

from pytest_torchguard.blame.caches import cache_slot, is_older
from pytest_torchguard.blame.counts import counts_of
from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import MORE_STEPS, Holder, find_holders, holders_of_each
from pytest_torchguard.blame.leaks import Leak
from pytest_torchguard.heap.handles import name_of
from pytest_torchguard.heap.paths import is_container
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import (
    ONLY_A_NOTE,
    ONLY_WARNS,
    CacheSlot,
    Count,
    Finding,
    Keeper,
    Severity,
    counted,
    in_bytes,
)
from pytest_torchguard.system.source_files import SourceFiles, is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Description, OwnerScope, PartType, Tracked

_LABELS_SHOWN = 4
_HOLDERS_SHOWN = 5
_LABEL_WIDTH = 160
_HOLDER_SEARCH = "kept by"


class Reported(NamedTuple):
    finding: Finding
    #: What it is about.
    groups: list[Group]
    #: False if any of it is a note by itself, whatever a rule makes of it.
    is_proven: bool = True

    @property
    def parts(self) -> list[Tracked]:
        return [part for group in self.groups for part in group.parts]


def to_findings(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> list[Reported]:
    """One finding for all leaks of one sort from one line. Those about processes come first."""
    alike: dict[object, list[Leak]] = collections.defaultdict(list)
    for leak in leaks:
        main, severity = leak.descriptions[0], _verdict(leak)[0]
        line = context.sources.origin(leak.group.main_part.creation.stack)
        ruled = (leak.ruling.severity(severity) if leak.ruling else severity), leak.is_allowed
        alike[leak.group.kind, main.subject, main.state, line, ruled, leak.was_on_self].append(leak)
    reported = []
    for same in sorted(alike.values(), key=lambda same: same[0].group.main_part.part_type is not PartType.PROCESS):
        first = same[0]
        if (finding := context.ask(first.group.main_part, None, _worded, same, scope, context.sources)) is None:
            continue
        if not (first.is_allowed or first.was_on_self):
            finding = context.faults.attempt(_HOLDER_SEARCH, finding, _with_holders, finding, same, scope, context)
        finding = first.ruling.applied_to(finding) if first.ruling else finding
        is_proven = all(_verdict(leak)[0] != "note" for leak in same)  # a rule can make a note look like its neighbour
        reported.append(Reported(finding, [leak.group for leak in same], is_proven))
    return reported


def _verdict(leak: Leak) -> tuple[Severity, str]:
    """Its severity before any rule, and the reason if that is less than a failure."""
    main = leak.descriptions[0]
    if reason := main.note_reason or leak.note_reason:
        return "note", reason
    if leak.was_on_self:
        return ("warn", "only pytest holds it") if KINDS[leak.group.kind].kept_on_self == "warn" else ("fail", "")
    return "warn" if main.warn_reason else "fail", main.warn_reason


def _worded(leaks: list[Leak], scope: OwnerScope, sources: SourceFiles) -> Finding:
    first, descriptions = leaks[0], [description for leak in leaks for description in leak.descriptions]
    kind, main, stack = KINDS[first.group.kind], descriptions[0], first.group.main_part.creation.stack
    fix, holder = first.fix or main.fix or kind.advice[main.subject], None
    if first.held is False and main.unheld_fix:
        fix = main.unheld_fix
    elif first.was_on_self:
        fix = f"Delete the attribute in teardown_method. {fix}"
        holder = "the test's `self`, which pytest keeps to the end of the run"
    details = [*main.details, *dict.fromkeys(row for leak in leaks for row in leak.details)]
    if others := collections.Counter(noun for leak in leaks for noun in leak.other_parts):
        details.append(("also holds", ", ".join(counted(count, noun) for noun, count in others.most_common())))
    severity, reason = _verdict(first)
    if reason:
        details.append((ONLY_A_NOTE if severity == "note" else ONLY_WARNS, reason))
    resources = [resource for leak in leaks for resource in leak.resources]
    origin, owners_frames = sources.origin(stack), sources.frames(each for each in stack if is_inside(each, scope.code))
    globs = {each.name_glob for each in descriptions}
    return Finding(
        kind=kind.name,
        severity=severity,
        owner=scope.owner,
        summary=_summary(descriptions),
        subject=main.subject,
        origin=origin,
        stack=first.stack,
        # Ten thousand tensors of a total all have one name.
        resources=tuple(resources if first.group.least_total is None else dict.fromkeys(resources)),
        holder=holder,
        details=tuple(details),
        fix=fix,
        processes=tuple(each.process for each in descriptions if each.process),
        action=main.action or kind.action,
        secret=main.secret,
        called_from=owners_frames[0] if owners_frames and owners_frames[0] != origin else None,
        name_glob=globs.pop() if len(globs) == 1 else "",
        size=sum(each.size for each in descriptions),
        counts=_counts(leaks, [None] * len(leaks)),
    )


def _counts(leaks: list[Leak], slots: list[CacheSlot | None]) -> tuple[Count, ...]:
    return counts_of([leak.group for leak in leaks], slots, [_verdict(leak)[0] != "fail" for leak in leaks])


def _summary(descriptions: list[Description]) -> str:
    """For example "2 Pool workers are still alive (pids 12, 13)"."""
    first, count = descriptions[0], len(descriptions)
    if first.summary:
        return first.summary + (f" (and {count - 1} more like it)" if count > 1 else "")
    if count > 1 and first.label_prefix and all(each.label_prefix == first.label_prefix for each in descriptions):
        labels = [f"{first.label_prefix}s {first.label}", *(each.label for each in descriptions[1:])]
    else:
        labels = [_shortened(f"{each.label_prefix} {each.label}".lstrip()) for each in descriptions if each.label]
    labels = list(dict.fromkeys(labels))
    shown = max(1, sum(width <= _LABEL_WIDTH for width in itertools.accumulate(map(len, labels[:_LABELS_SHOWN]))))
    if len(labels) > shown:
        labels[shown:] = ["..."]
    if size := sum(each.size for each in descriptions):
        labels.append(in_bytes(size))
    nouns = collections.Counter(each.noun for each in descriptions)
    things = " and ".join(counted(number, noun) for noun, number in nouns.items())
    text = f"{things} {'is' if count == 1 else 'are'} {first.state}"
    return f"{text} ({', '.join(labels)})" if labels else text


def _shortened(label: str) -> str:
    label, half = masked(label), _LABEL_WIDTH // 2
    return label if len(label) <= _LABEL_WIDTH else f"{label[:half]}...{label[-half:]}"


def _with_holders(finding: Finding, leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> Finding:
    groups = [leak.group for leak in leaks]
    holders, may_be_more = ([], False) if leaks[0].held is False else find_holders(groups, context)
    if not finding.processes:  # a child's cache ends with it, so the next test's child leaks again
        slots = _cache_slots(groups, holders, scope, context)
        filled_at = slots[0].frame if slots[0] and slots[0].sort == "cache" else None
        finding = replace(finding, counts=_counts(leaks, slots), filled_at=filled_at)
    if not holders:
        return finding
    paths = [holder.path for holder in holders[:_HOLDERS_SHOWN]]
    fix, details = finding.fix, dict(finding.details)
    if not leaks[0].fix and (caches := [f"{path.cache}.cache_clear()" for path in paths if path.cache]):
        fix = f"Call {' and '.join(caches)}, or use a fixture and no cache. {fix}"
    if others := [path.text for path in paths[1:]]:
        others += [counted(len(holders) - len(paths), "more holder")] if len(holders) > len(paths) else []
        details = {"and by": "\n".join(others), **details}
    if may_be_more:
        limit = f"what else keeps it: the search stops after {MORE_STEPS:,} more objects"
        details["not checked"] = "\n".join(filter(None, [details.get("not checked"), limit]))
    package, keeper = holders[0].module.partition(".")[0], _keeper(holders[0], context)
    finding = replace(finding, holder=paths[0].text, holding_package=package, keeper=keeper)
    return replace(finding, fix=fix, details=tuple(details.items()))


def _keeper(holder: Holder, context: TrackerContext) -> Keeper | None:
    path = f"{holder.module}."
    for step in holder.steps:
        path += step.text
        if not (is_container(step.target) or type(step.target) is tuple or is_older(step.target, context)):
            return Keeper(masked(path), name_of(type(step.target)))
    return None


def _cache_slots(
    groups: list[Group], holders: list[Holder], scope: OwnerScope, context: TrackerContext
) -> list[CacheSlot | None]:
    """That of each group. One line may fill several, as with `shard("train")` and `shard("test")`."""
    holders_of = holders_of_each(groups, holders, context)
    slots: list[CacheSlot | None] = []
    uncached: dict[object, CacheSlot | None] = {}  # one look is enough for all leaks with such a stack
    for group in groups:
        if (stack := group.main_part.creation.stack) in uncached:
            slots.append(uncached[stack])
            continue
        slots.append(slot := cache_slot(group, holders_of(group), scope, context))
        if not (slot and slot.sort == "cache"):
            uncached[stack] = slot
    return slots
