"""Putting leaks into words. Each finding is worded here, once, and carries its fix."""

import collections
import itertools
from dataclasses import replace
from types import CodeType
from typing import NamedTuple

from pytest_torchguard.blame.groups import Group, Leak
from pytest_torchguard.blame.holders import Holder, find_holder
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import ONLY_A_NOTE, ONLY_WARNS, Finding, Frame, Severity, counted, in_bytes
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Description, OwnerScope, Tracked

_LABELS_SHOWN = 4
_LABEL_WIDTH = 160
_HOLDER_SEARCH = "kept by"


class Reported(NamedTuple):
    finding: Finding
    #: The resources that it is about.
    parts: list[Tracked]


def split_off_accepted(
    groups: list[Group], scope: OwnerScope, options: CheckOptions, context: TrackerContext
) -> tuple[list[Leak], list[Group]]:
    """The leaks that the user accepts, which need no wait and no collection, and the other groups."""
    leaks = (leak for group in groups if (leak := group.describe(context)))
    accepted = {leak.group: leak for leak in leaks if options.decide(_word([leak], scope, context.sources)).accepted_by}
    return list(accepted.values()), [group for group in groups if group not in accepted]


def to_findings(leaks: list[Leak], scope: OwnerScope, options: CheckOptions, context: TrackerContext) -> list[Reported]:
    """One finding for all leaks of one sort from one line, with its verdict and with what keeps it alive."""
    alike: dict[object, list[Leak]] = collections.defaultdict(list)
    for leak in leaks:
        alone = options.decide(_word([leak], scope, context.sources))
        alike[alone.identity, alone.accepted_by, leak.leads[0].state, leak.ended_by].append(leak)
    reported = []
    for same in alike.values():
        finding = options.decide(_word(same, scope, context.sources))
        if not finding.accepted_by and same[0].ended_by is None and _HOLDER_SEARCH not in context.faults:
            with context.faults.contained(_HOLDER_SEARCH):
                if holder := find_holder(same[0].group, context.sources):
                    finding = _with_holder(finding, holder, same[0], scope, context.sources)
        reported.append(Reported(finding, [part for leak in same for part in leak.group.parts]))
    return reported


def _word(leaks: list[Leak], scope: OwnerScope, sources: SourceFiles) -> Finding:
    first, leads = leaks[0], [description for leak in leaks for description in leak.leads]
    kind, lead = KINDS[first.kind], leads[0]
    fix, warn_reason, holder = lead.fix or kind.advice[lead.subject], lead.warn_reason, None
    if first.ended_by == "collection":
        fix = f"Break the cycle, or let go of it by hand. {fix}"
        warn_reason = "only a garbage collection stops it, because it is in a reference cycle"
    elif first.ended_by == "dropping self":
        fix = f"Delete the attribute in teardown_method. {fix}"
        warn_reason = "only pytest holds it" if kind.kept_on_self == "warn" else ""
        holder = "the test's `self`, which pytest keeps to the end of the run"
    details = list(lead.details)
    if others := collections.Counter(noun for leak in leaks for noun in leak.other_parts):
        details.append(("also holds", ", ".join(counted(count, noun) for noun, count in others.most_common())))
    severity: Severity = "note" if lead.note_reason else "warn" if warn_reason else "fail"
    if severity != "fail":
        details.append((ONLY_A_NOTE, lead.note_reason) if lead.note_reason else (ONLY_WARNS, warn_reason))
    return Finding(
        kind=kind.name,
        severity=severity,
        owner=scope.owner,
        summary=_summary(leads),
        subject=lead.subject,
        origin=sources.origin(first.stack),
        stack=sources.frames(first.stack),
        resources=tuple(resource for leak in leaks for resource in leak.resources),
        holder=holder,
        details=tuple(details),
        fix=fix,
        action=lead.action or kind.action,
        size=sum(each.size for each in leads),
    )


def _summary(leads: list[Description]) -> str:
    """For example "2 Pool workers are still alive (pids 12, 13)"."""
    first, count = leads[0], len(leads)
    if first.summary:
        return first.summary + (f" (and {count - 1} more like it)" if count > 1 else "")
    if count > 1 and first.label_prefix and all(lead.label_prefix == first.label_prefix for lead in leads):
        labels = [f"{first.label_prefix}s {first.label}", *(lead.label for lead in leads[1:])]
    else:
        labels = [_shortened(f"{lead.label_prefix} {lead.label}".lstrip()) for lead in leads if lead.label]
    labels = list(dict.fromkeys(labels))
    shown = max(1, sum(width <= _LABEL_WIDTH for width in itertools.accumulate(map(len, labels[:_LABELS_SHOWN]))))
    if len(labels) > shown:
        labels[shown:] = ["..."]
    if size := sum(lead.size for lead in leads):
        labels.append(in_bytes(size))
    text = f"{counted(count, first.noun)} {'is' if count == 1 else 'are'} {first.state}"
    return f"{text} ({', '.join(labels)})" if labels else text


def _shortened(label: str) -> str:
    half = _LABEL_WIDTH // 2
    return label if len(label) <= _LABEL_WIDTH else f"{label[:half]}...{label[-half:]}"


def _with_holder(finding: Finding, holder: Holder, leak: Leak, scope: OwnerScope, sources: SourceFiles) -> Finding:
    # If a global keeps it, and code other than the test's put it there, any test could have been the first to do so.
    filled_at = None
    if holder.global_of and finding.origin and not _is_inside(finding.origin, scope.code, sources):
        filled_at = finding.origin
    elif holder.global_of is CodeOrigin.LIBRARY:
        filled_at = sources.innermost(leak.stack, CodeOrigin.LIBRARY)
    fix = finding.fix
    if holder.cache:
        fix = f"Call {holder.cache}.cache_clear(), or use a fixture and no cache. {fix}"
    return replace(finding, holder=holder.path, filled_at=filled_at, fix=fix)


def _is_inside(frame: Frame, code: CodeType | None, sources: SourceFiles) -> bool:
    """Whether the frame's line is in this function, or in one nested in it. True if the function is unknown."""
    if code is None:
        return True
    last = max(line or 0 for _, _, line in code.co_lines())
    return sources.short(code.co_filename) == frame.file and code.co_firstlineno <= frame.line <= last
