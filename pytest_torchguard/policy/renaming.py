"""Telling an entry that was renamed from one that is fixed."""

import collections
from collections.abc import Iterable, Iterator

from pytest_torchguard.model import function_key
from pytest_torchguard.policy.coverage import Covered
from pytest_torchguard.policy.entries import ANY_COUNT, ANYONE, NO_FILE, Entry


def renamed(stale: Iterable[Entry], new: Iterable[Entry], covered: Covered) -> dict[Entry, Entry]:
    """The stale entries that differ from a new one by one name. Where two could be meant, neither is taken."""
    by_pattern = collections.defaultdict(list)
    for entry in new:
        # A stale entry may have `*` for its count. If it is from an older format, it lacks the subject too.
        for form in entry, entry._replace(most=ANY_COUNT), Entry(*entry[:5]):
            for pattern in _patterns(form):
                by_pattern[pattern].append(entry)
    pairs = {}
    for entry in stale:
        # Two are enough to show that it is ambiguous.
        alike = {each for pattern in _patterns(entry) for each in by_pattern.get(pattern, [])[:2]}
        # If its test is still there, then that was fixed, and another has begun to leak.
        if len(alike) == 1 and (min(alike).owner == entry.owner or _may_be_gone(entry.owner, covered)):
            pairs[entry] = min(alike)
    claims = collections.Counter(pairs.values())
    return {old: entry for old, entry in pairs.items() if claims[entry] == 1}


def _may_be_gone(owner: str, covered: Covered) -> bool:
    return owner != ANYONE and not covered.has_seen(owner)


def _patterns(entry: Entry) -> Iterator[tuple[object, ...]]:
    """The entry without each of its names in turn. A test's or a file's name can stand in two columns."""
    function = function_key(entry.owner)
    place = () if entry.file == NO_FILE else (entry.file, entry.function)
    names = [*function.split("::"), entry.owner.removeprefix(function), *place, entry.detail]
    rest = entry.kind, entry.subject, entry.only_warns, entry.most, "" if place else entry.function
    for left_out in set(names) - {"", ANYONE}:
        yield *rest, *(None if name == left_out else name for name in names)
