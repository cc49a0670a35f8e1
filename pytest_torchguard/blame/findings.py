"""Putting leaks into words."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass

from pytest_torchguard.blame.bundles import Bundle
from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.model import Finding, Owner, Resource, counted, in_bytes
from pytest_torchguard.system.source_files import RawFrame, SourceFiles
from pytest_torchguard.trackers.base import Facts, Rank
from pytest_torchguard.trackers.makers import LOADER

_LABELS_SHOWN = 4
_LABEL_WIDTH = 160
_PART_NOUNS = {Rank.THREAD: "thread", Rank.MEMORY: "shared object", Rank.DESCRIPTOR: "descriptor"}


@dataclass
class Leak:
    """A bundle as it was at one moment, which can still be told after it has gone."""

    bundle: Bundle
    kind: str
    stack: tuple[RawFrame, ...]
    leads: list[Facts]
    resources: list[Resource]
    other_parts: list[str]
    doubt: str = ""
    holder: str | None = None


def describe(bundle: Bundle, ledger: Ledger) -> Leak | None:
    leads: list[Facts] = []
    resources: list[Resource] = []
    other_parts: list[str] = []
    kind, rank, whole = bundle.kind, bundle.lead.rank, bundle.whole
    for part in bundle.parts:
        if (facts := ledger.describe(part)) is None:
            return None
        resources.append(Resource(kind if part.rank == rank else part.kind, facts.name))
        if part.rank == rank:
            leads.append(facts)
        else:
            other_parts.append("prefetched tensor" if part in bundle.batches else _PART_NOUNS[part.rank])
    doubt = leads[0].doubt
    if whole:
        maker = whole.maker
        if maker.member and rank in (Rank.PROCESS, Rank.THREAD):
            noun = maker.member if rank is Rank.PROCESS or maker is not LOADER else "DataLoader thread"
            leads = [facts._replace(noun=noun, subject=maker.subject) for facts in leads]
        elif rank is Rank.DESCRIPTOR:
            leads = [facts._replace(subject=maker.subject, details=(("part of", maker.title),)) for facts in leads]
            if maker is LOADER and whole.ref() is None:
                doubt = "the loader is gone, and only torch's own exit hook keeps these"
        elif maker.subject == "mp_process":
            leads = [facts._replace(subject=maker.subject) for facts in leads]
    return Leak(bundle, kind, bundle.lead.birth.stack, leads, resources, other_parts, doubt)


def to_finding(leaks: list[Leak], owner: Owner, sources: SourceFiles) -> Finding:
    """One finding for leaks that are alike."""
    first = leaks[0]
    leads = [facts for leak in leaks for facts in leak.leads]
    details = list(leads[0].details)
    if others := collections.Counter(noun for leak in leaks for noun in leak.other_parts):
        details.append(("also holds", ", ".join(counted(count, noun) for noun, count in others.most_common())))
    if first.doubt:
        details.append(("only warns", first.doubt))
    return Finding(
        kind=first.kind,
        severity="warn" if first.doubt else "fail",
        owner=owner,
        summary=_summary(leads),
        subject=leads[0].subject,
        origin=sources.origin(first.stack),
        stack=sources.frames(first.stack),
        resources=tuple(resource for leak in leaks for resource in leak.resources),
        holder=first.holder,
        details=tuple(details),
    )


def _summary(leads: list[Facts]) -> str:
    first, count = leads[0], len(leads)
    if first.summary:
        return first.summary + (f" (and {count - 1} more like it)" if count > 1 else "")
    labels = list(dict.fromkeys(_shortened(facts.label) for facts in leads if facts.label))
    for prefix in "pid ", "fd ":
        if len(labels) > 1 and all(label.removeprefix(prefix).isdigit() for label in labels):
            labels = [label.removeprefix(prefix) for label in labels]
            labels[0] = f"{prefix.strip()}s {labels[0]}"
    shown = max(1, sum(width <= _LABEL_WIDTH for width in itertools.accumulate(map(len, labels[:_LABELS_SHOWN]))))
    if len(labels) > shown:
        labels[shown:] = ["..."]
    if size := sum(facts.size for facts in leads):
        labels.append(in_bytes(size))
    text = f"{counted(count, first.noun)} {'is' if count == 1 else 'are'} {first.state}"
    return f"{text} ({', '.join(labels)})" if labels else text


def _shortened(label: str) -> str:
    half = _LABEL_WIDTH // 2
    return label if len(label) <= _LABEL_WIDTH else f"{label[:half]}...{label[-half:]}"
