"""Putting leaks into words. Each finding is worded here, once, and carries its fix."""

import collections
import itertools
from dataclasses import replace
from typing import NamedTuple

from pytest_torchguard.blame.caches import cache_slot
from pytest_torchguard.blame.groups import Group, Leak
from pytest_torchguard.blame.holders import Holder, find_holders, holders_of
from pytest_torchguard.blame.native_objects import new_in_user_globals
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.roots import user_globals
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import ONLY_A_NOTE, ONLY_WARNS, CacheSlot, Finding, Severity, counted, in_bytes
from pytest_torchguard.system.source_files import SourceFiles, is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Description, OwnerScope, Tracked

_LABELS_SHOWN = 4
_HOLDERS_SHOWN = 5
_LABEL_WIDTH = 160
_HOLDER_SEARCH = "kept by"


class Reported(NamedTuple):
    finding: Finding
    #: What it is about.
    groups: list[Group]

    @property
    def parts(self) -> list[Tracked]:
        return [part for group in self.groups for part in group.parts]


def split_off_accepted(
    groups: list[Group], scope: OwnerScope, options: CheckOptions, context: TrackerContext
) -> tuple[list[Leak], list[Group]]:
    """The leaks that a rule accepts, which need no wait and no collection, and the other groups.

    What the baseline accepts must still have its chance to go away, or its entry would never become stale.
    """
    leaks = (leak for group in groups if (leak := group.describe(context)))
    decided = ((leak, options.decide(_finding_for([leak], scope, context.sources))) for leak in leaks)
    accepted = {leak.group: leak for leak, finding in decided if finding.accepted_by == "rule"}
    return list(accepted.values()), [group for group in groups if group not in accepted]


def to_findings(leaks: list[Leak], scope: OwnerScope, options: CheckOptions, context: TrackerContext) -> list[Reported]:
    """One finding for all leaks of one sort from one line, with its verdict and with what keeps it alive."""
    alike: dict[object, list[Leak]] = collections.defaultdict(list)
    for leak in leaks:
        alone = options.decide(_finding_for([leak], scope, context.sources))
        alike[alone.identity, alone.accepted_by, leak.descriptions[0].state, leak.ended_by].append(leak)
    reported = []
    for same in alike.values():
        worded = _finding_for(same, scope, context.sources)
        finding = options.decide(worded)
        if not finding.accepted_by and same[0].ended_by is None and _HOLDER_SEARCH not in context.faults:
            with context.faults.contained(_HOLDER_SEARCH):
                # Ask again, because the baseline may accept the cache that holds it.
                finding = options.decide(_with_holders(worded, same, scope, context))
        unchecked = {f"{question}: {limit}": None for leak in same for question, limit in leak.group.unchecked.items()}
        if unchecked and same[0].ended_by is None:
            finding = replace(finding, details=(*finding.details, ("not checked", "\n".join(unchecked))))
        reported.append(Reported(finding, [leak.group for leak in same]))
    return reported


def _find_holders(leaks: list[Leak], context: TrackerContext) -> list[Holder]:
    first, sources = leaks[0], context.sources
    holders = [] if first.group.unheld else find_holders([leak.group for leak in leaks], sources)
    if not holders and first.group.main_part.native and not first.note_reason:
        return holders_of(first.group, new_in_user_globals(context), [user_globals(sources)])
    return holders


def _finding_for(leaks: list[Leak], scope: OwnerScope, sources: SourceFiles) -> Finding:
    first, descriptions = leaks[0], [description for leak in leaks for description in leak.descriptions]
    kind, main = KINDS[first.kind], descriptions[0]
    fix, warn_reason, holder = main.fix or kind.advice[main.subject], first.warn_reason or main.warn_reason, None
    if first.group.unheld and main.unheld_fix:
        fix = main.unheld_fix
    elif first.ended_by == "collection":
        fix = f"Break the cycle, or let go of it by hand. {fix}"
        warn_reason = "only a garbage collection stops it, because it is in a reference cycle"
    elif first.ended_by == "dropping self":
        fix = f"Delete the attribute in teardown_method. {fix}"
        warn_reason = "only pytest holds it" if kind.kept_on_self == "warn" else ""
        holder = "the test's `self`, which pytest keeps to the end of the run"
    details = list(main.details)
    if others := collections.Counter(noun for leak in leaks for noun in leak.other_parts):
        details.append(("also holds", ", ".join(counted(count, noun) for noun, count in others.most_common())))
    note_reason = main.note_reason or first.note_reason
    severity: Severity = "note" if note_reason else "warn" if warn_reason else "fail"
    if severity != "fail":
        details.append((ONLY_A_NOTE, note_reason) if note_reason else (ONLY_WARNS, warn_reason))
    origin, stack = sources.origin(first.stack), sources.frames(first.stack)
    owners_frames = sources.frames(frame for frame in first.stack if is_inside(frame, scope.code))
    called_from = owners_frames[0] if owners_frames and owners_frames[0] != origin else None
    globs = {each.name_glob for each in descriptions}
    return Finding(
        kind=kind.name,
        severity=severity,
        owner=scope.owner,
        summary=_summary(descriptions),
        subject=main.subject,
        origin=origin,
        stack=stack,
        resources=tuple(resource for leak in leaks for resource in leak.resources),
        holder=holder,
        details=tuple(details),
        fix=fix,
        processes=tuple(each.process for each in descriptions if each.process),
        action=main.action or kind.action,
        secret=main.secret,
        called_from=called_from,
        name_glob=globs.pop() if len(globs) == 1 else "",
        size=sum(each.size for each in descriptions),
        first_owner=first.group.main_part.creation.first_owner if first.group.parts else None,
    )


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
    half = _LABEL_WIDTH // 2
    return label if len(label) <= _LABEL_WIDTH else f"{label[:half]}...{label[-half:]}"


def _with_holders(finding: Finding, leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> Finding:
    holders = _find_holders(leaks, context)
    slots = _cache_slots(leaks, holders, scope, context.sources)
    finding = replace(finding, cache_slots=slots, filled_at=slots[0] and slots[0].frame)
    if not holders:
        return finding
    paths = [holder.path for holder in holders[:_HOLDERS_SHOWN]]
    fix, details = finding.fix, finding.details
    if caches := [f"{path.cache}.cache_clear()" for path in paths if path.cache]:
        fix = f"Call {' and '.join(caches)}, or use a fixture and no cache. {fix}"
    if others := [path.text for path in paths[1:]]:
        others += [counted(len(holders) - len(paths), "more holder")] if len(holders) > len(paths) else []
        details = (("and by", "\n".join(others)), *details)
    return replace(finding, holder=paths[0].text, fix=fix, details=details)


def _cache_slots(
    leaks: list[Leak], holders: list[Holder], scope: OwnerScope, sources: SourceFiles
) -> tuple[CacheSlot | None, ...]:
    """One line may fill several slots, as with `shard("train")` and `shard("test")`."""
    slots: list[CacheSlot | None] = []
    uncached = set()  # one search is enough for all leaks with such a stack
    for leak in (leak for leak in leaks if leak.stack not in uncached):
        own = holders if len(leaks) == 1 else find_holders([leak.group], sources, only_first=True)
        paths = [holder.steps for holder in own] or [()]
        slots.append(slot := next(filter(None, (cache_slot(leak, path, scope.code, sources) for path in paths)), None))
        if not (slot and slot.repeatable):
            uncached.add(leak.stack)
            slots += [None] if slot else []
    return tuple(slots)
