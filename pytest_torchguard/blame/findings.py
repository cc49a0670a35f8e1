"""Putting leaks into words. Each finding is worded here, once, and carries its fix and what keeps it alive."""

import collections
import itertools
from typing import NamedTuple

from pytest_torchguard.blame.holders import MORE_STEPS
from pytest_torchguard.blame.kept import Kept, counts_of, what_keeps
from pytest_torchguard.blame.leaks import Leak
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import ONLY_A_NOTE, ONLY_WARNS, Finding, counted, grouped, in_bytes, shortened
from pytest_torchguard.system.source_files import SourceFiles, is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Description, OwnerScope, PartType, Tracked

_LABELS_SHOWN = 4
_HOLDERS_SHOWN = 5
_LABEL_WIDTH = 160
_HOLDER_SEARCH = "kept by"
_SEARCH_STOPPED = f"what else keeps it: the search stops after {MORE_STEPS:,} more objects"


class Reported(NamedTuple):
    finding: Finding
    #: What it is about.
    leaks: list[Leak]

    @property
    def parts(self) -> list[Tracked]:
        return [part for leak in self.leaks for part in leak.group.parts]


def to_findings(leaks: list[Leak], scope: OwnerScope, context: TrackerContext) -> list[Reported]:
    """One finding for all leaks of one sort from one line. Those about processes come first."""

    def sort_of(leak: Leak) -> object:
        main, severity = leak.descriptions[0], leak.verdict.severity
        line = context.sources.origin(leak.group.main_part.creation.stack)
        ruled = (leak.ruling.severity(severity) if leak.ruling else severity), leak.is_allowed
        return leak.group.kind, main.subject, main.state, line, ruled, leak.holder

    alike, reported = grouped(leaks, sort_of).values(), []
    for same in sorted(alike, key=lambda same: same[0].group.main_part.part_type is not PartType.PROCESS):
        first, kept = same[0], Kept([None] * len(same))
        if not (first.is_allowed or first.holder):
            kept = context.faults.attempt(_HOLDER_SEARCH, kept, what_keeps, same, scope, context)
        if finding := context.ask(first.group.main_part, None, _worded, same, kept, scope, context.sources):
            reported.append(Reported(first.ruling.applied_to(finding) if first.ruling else finding, same))
    return reported


def _worded(leaks: list[Leak], kept: Kept, scope: OwnerScope, sources: SourceFiles) -> Finding:
    first, descriptions = leaks[0], [description for leak in leaks for description in leak.descriptions]
    kind, main, stack = KINDS[first.group.kind], descriptions[0], first.group.main_part.creation.stack
    paths, slot, fix = kept.paths[:_HOLDERS_SHOWN], kept.slots[0], first.advice
    if not first.fix and (caches := [f"{path.cache}.cache_clear()" for path in paths if path.cache]):
        fix = f"Call {' and '.join(caches)}, or use a fixture and no cache. {fix}"

    resources = [resource for leak in leaks for resource in leak.resources]
    origin, owners_frames = sources.origin(stack), sources.frames(each for each in stack if is_inside(each, scope.code))
    globs = {each.name_glob for each in descriptions}
    return Finding(
        kind=kind.name,
        severity=first.verdict.severity,
        owner=scope.owner,
        summary=_summary(descriptions),
        subject=main.subject,
        origin=origin,
        stack=first.stack,
        # Ten thousand tensors of a total all have one name.
        resources=tuple(resources if first.group.least_total is None else dict.fromkeys(resources)),
        holder=paths[0].text if paths else first.holder or None,
        filled_at=slot.frame if slot and slot.sort == "cache" else None,
        details=_details(leaks, kept),
        fix=fix,
        processes=tuple(each.process for each in descriptions if each.process),
        action=main.action or kind.action,
        secret=main.secret,
        called_from=owners_frames[0] if owners_frames and owners_frames[0] != origin else None,
        name_glob=globs.pop() if len(globs) == 1 else "",
        size=sum(each.size for each in descriptions),
        counts=counts_of(leaks, kept.slots),
        keeper=kept.keeper,
        holding_package=kept.package,
    )


def _details(leaks: list[Leak], kept: Kept) -> tuple[tuple[str, str], ...]:
    holders, (severity, reason) = [path.text for path in kept.paths[1:_HOLDERS_SHOWN]], leaks[0].verdict
    holders += [counted(len(kept.paths) - _HOLDERS_SHOWN, "more holder")] if kept.paths[_HOLDERS_SHOWN:] else []
    parts = collections.Counter(noun for leak in leaks for noun in leak.other_parts)
    rows = [
        ("and by", "\n".join(holders)),
        *leaks[0].descriptions[0].details,
        *dict.fromkeys(row for leak in leaks for row in leak.details),
        ("also holds", ", ".join(counted(count, noun) for noun, count in parts.most_common())),
        (ONLY_A_NOTE if severity == "note" else ONLY_WARNS, reason),
        ("not checked", _SEARCH_STOPPED if kept.may_be_more else ""),
    ]
    by_label = grouped((row for row in rows if row[1]), lambda row: row[0])
    return tuple((label, "\n".join(text for _, text in same)) for label, same in by_label.items())


def _summary(descriptions: list[Description]) -> str:
    """For example "2 Pool workers are still alive (pids 12, 13)"."""
    first, count = descriptions[0], len(descriptions)
    if first.summary:
        return first.summary + (f" (and {count - 1} more like it)" if count > 1 else "")
    if count > 1 and first.label_prefix and all(each.label_prefix == first.label_prefix for each in descriptions):
        labels = [f"{first.label_prefix}s {first.label}", *(each.label for each in descriptions[1:])]
    else:
        labels = [f"{each.label_prefix} {each.label}".lstrip() for each in descriptions if each.label]
        labels = [shortened(label, _LABEL_WIDTH) for label in labels]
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
