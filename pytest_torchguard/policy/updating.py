"""Bringing a baseline's entries up to date with what a run has found."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import function_key
from pytest_torchguard.policy.acceptance import unaccepted
from pytest_torchguard.policy.baseline import Baseline
from pytest_torchguard.policy.entries import ANY_COUNT, ANYONE, KEPT_BY, UNCOUNTED, Entry, Item, case_key

#: A longer parameter id would make a line that can't be read again.
_LONGEST_OWNER = 1000


def update(
    baseline: Baseline,
    items: list[Item],
    passed: Mapping[str, Collection[str]],
    in_full: Collection[str],
    seen_whole: Callable[[Entry], bool],
) -> None:
    """Make it accept these items.

    `passed` has the node ids of the cases that passed, by function. `in_full` has the functions whose cases all did.
    An entry whose leaks this run has `seen_whole` is written anew. Of any other, the count can only rise.
    """
    items = _without_false_caches(items)
    old = {item: baseline.accepting(item) for item in items}
    replaced = {entry for each in old.values() for entry in each if entry.most != ANY_COUNT and seen_whole(entry)}
    staying = {item: [entry for entry in entries if entry not in replaced] for item, entries in old.items()}
    by_check = collections.defaultdict(list)
    for item in items:
        by_check[item.finding.check].append(item)
    for_cases = (entry for entry in baseline.entries if entry.owner != function_key(entry.owner))
    with_ids = {entry for entry in map(_without_id, for_cases) if entry.owner not in in_full}
    fresh = _FreshEntries(items, passed, with_ids)

    wanted: dict[Entry, list[Item]] = collections.defaultdict(list)
    for item in (item for same in by_check.values() for item in unaccepted(same, staying.__getitem__)):
        for entry in _kept_for(item, old[item], replaced) or fresh.entries_for(item):
            wanted[entry].append(item)
    successors = {each: entry for entry in sorted(wanted, reverse=True) for item in wanted[entry] for each in old[item]}
    counted = {entry: entry._replace(most=_count(same)) for entry, same in wanted.items()}
    baseline.update(
        counted.values(), replaced, {each: counted[successors[each]] for each in replaced & successors.keys()}
    )


def _count(items: list[Item]) -> int:
    """The most that one check has found. Under xdist, the lines of a fixture's leak are spread over several checks."""
    totals: collections.Counter[object] = collections.Counter()
    lines = collections.defaultdict(set)
    for item in items:
        totals[item.finding.check] += item.count.number
        lines[item.finding.owner].add(item.finding.origin)
    return max(*totals.values(), *map(len, lines.values()))


def _without_false_caches(items: list[Item]) -> list[Item]:
    """Only the second test to fill a slot shows that it is no cache. That then holds for the first one too."""
    refilled = {slot.key for item in items if (slot := item.count.slot) and slot.sort == "refilled"}
    return [
        replace(item, count=item.count._replace(slot=None))
        if (slot := item.count.slot) and slot.key in refilled
        else item
        for item in items
    ]


def _kept_for(item: Item, entries: list[Entry], replaced: Collection[Entry]) -> list[Entry]:
    """The entry that goes on accepting the item, if any. One for anyone may be the user's own, and is not narrowed."""
    for entry in sorted(entries, key=lambda entry: entry.owner != ANYONE):
        with_sort = entry._replace(subject=item.finding.subject, only_warns=item.count.only_warns, most=UNCOUNTED)
        # Without a count, a cache's entry may name torch's function, and so accept a namesake in any file.
        is_outdated = entry.is_for_cache and entry.most == UNCOUNTED and item.cache
        if entry.owner == ANYONE and not is_outdated:
            return [with_sort]
        if entry not in replaced and with_sort == entry.key:
            return [with_sort]
    return []


def _without_id(entry: Entry) -> Entry:
    return entry.key._replace(owner=function_key(entry.owner))


class _FreshEntries:
    def __init__(self, items: list[Item], passed: Mapping[str, Collection[str]], with_ids: Collection[Entry]) -> None:
        """`with_ids` are the entries of which an earlier run has found that some case is clean."""
        self._passed = passed
        self._with_ids = with_ids
        #: The items of all cases, by the entry that their function would get.
        self._alike: dict[Entry, list[Item]] = collections.defaultdict(list)
        #: Which function fills a cache may depend on its first caller, and one entry must serve all.
        self._of_slot: dict[Entry, Entry] = {}
        for item in items:
            self._alike[item.owners_entry()].append(item)
        for entry in sorted(item.entry() for item in items if item.cache):
            self._of_slot.setdefault(entry._replace(function=""), entry)
        self._has_clean_case = functools.cache(self._any_case_is_clean)
        self._common_cache = functools.cache(self._cache_of_all_cases)

    def entries_for(self, item: Item) -> list[Entry]:
        entry, case = item.owners_entry(), case_key(item.finding.owner.name)
        if item.cache:
            of_slot, cache = self._of_slot[item.entry()._replace(function="")], self._common_cache(entry)
            return [of_slot, *([of_slot._replace(owner=entry.owner, detail=KEPT_BY + cache)] if cache else [])]
        is_narrow = entry in self._with_ids or self._has_clean_case(entry)
        return [entry._replace(owner=case) if is_narrow and len(case) <= _LONGEST_OWNER else entry]

    def _any_case_is_clean(self, entry: Entry) -> bool:
        leaking = {item.finding.owner.name for item in self._alike[entry]}
        return not (KINDS[entry.kind].hides_repeats or leaking.issuperset(self._passed.get(entry.owner, ())))

    def _cache_of_all_cases(self, entry: Entry) -> str:
        """The cache in which each case fills a slot of its own, if any. A further case will fill one more."""
        slots = [item.cache for item in self._alike[entry]]
        if len(self._passed.get(entry.owner, ())) < 2 or self._has_clean_case(entry) or not all(slots):
            return ""
        common = set.intersection(*({*slot.starts[: slot.starts.index(slot.name)]} for slot in slots if slot))
        return max(common, key=len, default="")
