"""Bringing a baseline's entries up to date with what a run has found."""

import collections
import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import case_key, function_key, grouped
from pytest_torchguard.policy.acceptance import unaccepted
from pytest_torchguard.policy.baseline import Baseline
from pytest_torchguard.policy.coverage import Covered
from pytest_torchguard.policy.entries import ANY_COUNT, ANYONE, KEPT_BY, UNCOUNTED, Entry, Item
from pytest_torchguard.policy.renaming import renamed

#: A longer parameter id would make a line that can't be read again.
_LONGEST_OWNER = 1000


def update(
    baseline: Baseline, items: list[Item], stale: list[Entry], covered: Covered, seen_whole: Callable[[Entry], bool]
) -> dict[Entry, Entry]:
    """Make it accept these items, and drop the stale entries. Of those, return the renamed ones with their new forms.

    An entry whose leaks the runs have `seen_whole` is written anew. Of any other, the count can only rise.
    """
    items = sorted(_without_false_caches(items, baseline), key=lambda item: covered.place_of(item.finding.owner.name))
    old = {item: [entry for entry in baseline.accepting(item) if not _is_for_later_cases(entry)] for item in items}
    replaced = {entry for each in old.values() for entry in each if entry.most != ANY_COUNT and seen_whole(entry)}
    staying = {item: [entry for entry in entries if entry not in replaced] for item, entries in old.items()}
    by_check = grouped(items, lambda item: item.finding.check)
    for_cases = (entry for entry in baseline.entries.keys() - stale if entry.owner != function_key(entry.owner))
    fresh = _FreshEntries(items, covered, set(filter(covered.gap, map(_without_id, for_cases))))

    wanted: dict[Entry, list[Item]] = collections.defaultdict(list)
    for item in (item for same in by_check.values() for item in unaccepted(same, staying.__getitem__)):
        for entry in _kept_for(item, old[item], replaced) or fresh.entries_for(item):
            wanted[entry].append(item)
    successors = {each: entry for entry in sorted(wanted, reverse=True) for item in wanted[entry] for each in old[item]}
    counted = {entry: entry._replace(most=_count(same)) for entry, same in wanted.items()}
    known = {entry.key for entry in baseline.entries}
    new_names = renamed(stale, [counted[entry] for entry in wanted if entry not in known], covered)
    rewritten = {each: counted[successors[each]] for each in replaced & successors.keys()}
    baseline.update(counted.values(), [*replaced, *stale], rewritten | new_names)
    return new_names


def _count(items: list[Item]) -> int:
    """The most that one check has found. Workers and shards each see only some lines of a fixture's leak."""
    totals: collections.Counter[object] = collections.Counter()
    lines = collections.defaultdict(set)
    for item in items:
        totals[item.finding.check] += item.count.number
        if item.finding.owner.type != "test":
            lines[item.finding.owner].add(item.finding.origin)
    return max([*totals.values(), *map(len, lines.values())])


def _is_for_later_cases(entry: Entry) -> bool:
    """A test's entry for a whole cache stands beside those of the slots. Neither takes the place of the other."""
    return entry.is_for_cache and entry.owner != ANYONE and entry.most != UNCOUNTED


def _without_false_caches(items: list[Item], baseline: Baseline) -> list[Item]:
    """Only the second test to fill a slot shows that it is no cache. That then holds for the first one too."""
    refilled = {slot.key for item in items if (slot := item.count.slot) and slot.sort == "refilled"}
    # No shard may have two such tests. But an earlier run had, if it gave each of them an entry.
    has_own_entry: dict[tuple[str, str], dict[str, bool]] = collections.defaultdict(dict)
    for item in items:
        if item.cache:
            own = (each for each in baseline.accepting(item) if each.owner != ANYONE and not each.is_for_cache)
            has_own_entry[item.cache.key][item.finding.owner.name] = any(each.most != UNCOUNTED for each in own)
    refilled |= {key for key, owners in has_own_entry.items() if len(owners) > 1 and all(owners.values())}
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
    def __init__(self, items: list[Item], covered: Covered, with_ids: Collection[Entry]) -> None:
        """`items` are in the suite's order. `with_ids` are the entries of which an earlier run found a clean case."""
        self._passed = covered.passed
        self._with_ids = with_ids
        #: The items of all cases, by the entry that their function would get.
        self._alike = grouped(items, Item.owners_entry)
        #: Each worker and shard fills a cache anew. In one whole run, only the first of those tests would have.
        self._first_of_slot: dict[Entry, Item] = {}
        for item in items:
            if item.cache:
                self._first_of_slot.setdefault(item.entry()._replace(function=""), item)
        self._has_clean_case = functools.cache(self._any_case_is_clean)
        self._common_cache = functools.cache(self._cache_of_all_cases)

    def entries_for(self, item: Item) -> list[Entry]:
        entry, case = item.owners_entry(), case_key(item.finding.owner.name)
        if item.cache:
            # Which function fills a cache may depend on its first caller, and one entry must serve all.
            of_slot, cache = self._first_to_fill(item).entry(), self._common_cache(entry)
            return [of_slot, *([of_slot._replace(owner=entry.owner, detail=KEPT_BY + cache)] if cache else [])]
        is_narrow = entry in self._with_ids or self._has_clean_case(entry)
        return [entry._replace(owner=case) if is_narrow and len(case) <= _LONGEST_OWNER else entry]

    def _first_to_fill(self, item: Item) -> Item:
        return self._first_of_slot[item.entry()._replace(function="")]

    def _any_case_is_clean(self, entry: Entry) -> bool:
        items = self._alike[entry]
        first = (
            item for item in items if not item.cache or self._first_to_fill(item).finding.owner == item.finding.owner
        )
        leaking = {case_key(item.finding.owner.name) for item in first}
        return not (KINDS[entry.kind].hides_repeats or leaking.issuperset(self._passed.get(entry.owner, ())))

    def _cache_of_all_cases(self, entry: Entry) -> str:
        """The cache in which each case fills a slot of its own, if any. A further case will fill one more."""
        slots = [item.cache for item in self._alike[entry]]
        if len(self._passed.get(entry.owner, ())) < 2 or self._has_clean_case(entry) or not all(slots):
            return ""
        common = set.intersection(*({*slot.starts[: slot.starts.index(slot.name)]} for slot in slots if slot))
        return max(common, key=len, default="")
