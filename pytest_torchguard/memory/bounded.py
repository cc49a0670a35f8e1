"""Telling a cache with a limit from one that grows. Each function takes the objects on the path to the memory."""

import collections
import itertools
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import is_a
from pytest_torchguard.heap.paths import LRU_CACHE


def is_full(chain: list[Any]) -> bool:
    """Whether one of Python's own caches is among them, and has reached its limit."""
    caches = [link.cache_info() for link in chain if type(link) is LRU_CACHE]
    queues = [link for link in chain if type(link) is collections.deque]
    return any(each.currsize == each.maxsize for each in caches) or any(len(each) == each.maxlen for each in queues)


class Ends(NamedTuple):
    """The ids of a list or a dict, and of its first two items and its last."""

    container: int = 0
    items: tuple[int, ...] = ()

    def has_dropped_items_of(self, earlier: "Ends") -> bool:
        """One that only grows keeps its items at one end, but for a slot such as "latest"."""
        changed = [now != before for now, before in zip(self.items, earlier.items, strict=False)]
        return self.container == earlier.container and changed == [True] * 3


def ends_of_largest(chain: list[Any]) -> Ends:
    views: list[tuple[object, Any]] = [(link, dict.values(link)) for link in chain if is_a(link, dict)]
    views += [(link, link) for link in chain if type(link) is list]
    link, items = max(views, key=lambda view: len(view[1]), default=(None, ()))
    return Ends(id(link), tuple(map(id, [*itertools.islice(items, 2), *itertools.islice(reversed(items), 1)])))
