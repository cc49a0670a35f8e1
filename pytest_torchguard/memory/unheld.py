"""What is left once all holders have had their shares, and the garbage has gone."""

import collections
from collections.abc import Iterator

from pytest_torchguard.memory.causes import Cause, Sort
from pytest_torchguard.memory.holders import Holder
from pytest_torchguard.memory.totals import Gain, Shares, Totals

#: In bytes: a small Python object, with its part of the containers that hold it.
_PYTHON_OBJECT = 150


def unheld(totals: Totals, holders: list[Holder], threshold: int) -> Iterator[Cause]:
    """Each function that is over the threshold is judged by itself, and all the others together."""
    groups = collections.defaultdict(list)
    for gain in totals.gains.values():
        if gain.owner.type == "test" and gain.function not in totals.garbage:
            groups[gain.function if totals.unexplained[gain.function] > threshold else ""].append(gain)
    suspects = {gain: holder for holder in holders for gain in holder.suspects}
    for gains in groups.values():
        sort, by_holder = _sort_of(gains), collections.defaultdict[Holder | None, Shares](Shares)
        for gain, size in _outside_python(gains).items():
            by_holder[suspects.get(gain)][gain] = size
        for holder, shares in by_holder.items():
            for function, sizes in totals.lasting(shares, threshold).items():
                if holder and (path := holder.opaque_path):
                    yield Cause("likely", holder.key, function, sizes, ("object",), path.text, path.cache)
                elif sort == "native":
                    yield Cause(sort, function, function, sizes, ("native",))
                else:
                    yield Cause(sort, "", function, sizes, ("allocator",))


def _outside_python(gains: list[Gain]) -> dict[Gain, int]:
    """Small objects that no one holder has much of, such as pytest's reports, are not native code's doing."""
    left = sum(gain.unexplained for gain in gains)
    in_objects = max(0, sum(gain.objects for gain in gains)) * _PYTHON_OBJECT
    native = min(left, sum(gain.in_use - gain.explained for gain in gains) - in_objects)
    return {gain: gain.unexplained * native // left for gain in gains if gain.unexplained and native > 0}


def _sort_of(gains: list[Gain]) -> Sort:
    """Only `malloc` tells that it is in use. Another allocator also grows when a test needs more for a while."""
    left = sum(gain.unexplained for gain in gains)
    return "native" if sum(gain.in_malloc - gain.explained for gain in gains) >= left / 2 else "unknown"
