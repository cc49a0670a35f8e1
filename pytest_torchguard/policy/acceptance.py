"""Whether the baseline has room for what one check has found. Findings are by line, so several can share an entry."""

import collections
from collections.abc import Callable, Iterable, Sequence

from pytest_torchguard.model import OF_BASELINE, Finding
from pytest_torchguard.policy.baseline import Baseline
from pytest_torchguard.policy.entries import ANYONE, Entry, Item, items_of

_ENTRIES_SHOWN = 3


def unaccepted(items: Sequence[Item], entries_for: Callable[[Item], Iterable[Entry]]) -> list[Item]:
    """Those of one check. If an entry is exceeded, nobody can tell which of its items is the new one, so it is all."""
    entries = {item: sorted(entries_for(item), key=_narrowest_first) for item in items}
    used: collections.Counter[Entry] = collections.Counter()
    over, exceeded = set[Item](), set[object]()
    # The worse an item, the fewer entries can take it. So it chooses first.
    for item in sorted(items, key=lambda item: (item.count.only_warns, len(item.subjects), -len(entries[item]))):
        left = item.count.number
        for entry in entries[item]:
            used[entry] += (taken := min(left, entry.most - used[entry]))
            left -= taken
        if left:
            over.add(item)
            exceeded.update((entry, item.sort) for entry in entries[item])
    return [item for item in items if item in over or any((each, item.sort) in exceeded for each in entries[item])]


def _narrowest_first(entry: Entry) -> tuple[bool, ...]:
    return not entry.is_for_cache, entry.owner == ANYONE, not entry.only_warns


def refused(findings: list[Finding], baseline: Baseline) -> dict[int, Finding]:
    """By the id of each that the baseline does not accept: that finding, with what the baseline does accept."""
    items = unaccepted(items_of(findings), baseline.accepting)
    totals: collections.Counter[Entry] = collections.Counter()
    for item in items:
        totals[item.entry()] += item.count.number
    lines: dict[int, dict[str, None]] = {id(item.finding): {} for item in items}
    for item in items:
        if similar := baseline.similar(item)[:_ENTRIES_SHOWN]:
            found = item.entry()._replace(most=totals[item.entry()])
            lines[id(item.finding)] |= dict.fromkeys([*(f"accepts  {each}" for each in similar), f"found    {found}"])
    with_lines = ((each, "\n".join(lines[id(each)])) for each in findings if id(each) in lines)
    return {id(finding): finding.with_row(OF_BASELINE, text) for finding, text in with_lines}
