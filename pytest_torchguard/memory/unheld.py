"""What is left once all holders have had their shares, and the garbage has gone."""

import collections
from collections.abc import Iterator

from pytest_torchguard.memory.causes import Cause, Sort
from pytest_torchguard.memory.holders import Holder
from pytest_torchguard.memory.shares import lasting
from pytest_torchguard.memory.totals import Gain, Shares, Totals, outside_python


def unheld(totals: Totals, holders: list[Holder], threshold: int) -> Iterator[Cause]:
    """Each function that is over the threshold is judged by itself, and all the others together."""
    suspects = {gain: holder for holder in holders for gain in holder.suspects}
    for gains in totals.groups(threshold):
        sort, by_holder = _sort_of(gains), collections.defaultdict[Holder | None, Shares](Shares)
        for gain, size in outside_python(gains).items():
            by_holder[suspects.get(gain)][gain] = size
        for holder, shares in by_holder.items():
            for function, sizes in lasting(totals, shares, threshold).items():
                if holder and (path := holder.opaque_path):
                    yield Cause("likely", holder.key, function, sizes, ("object",), path.text, path.cache)
                elif sort == "native":
                    yield Cause(sort, function, function, sizes, ("native",))
                else:
                    yield Cause(sort, "", function, sizes, ("allocator",))


def _sort_of(gains: list[Gain]) -> Sort:
    """Only `malloc` tells that it is in use. Another allocator also grows when a test needs more for a while."""
    left = sum(gain.unexplained for gain in gains)
    return "native" if sum(gain.in_malloc - gain.explained for gain in gains) >= left / 2 else "unknown"
