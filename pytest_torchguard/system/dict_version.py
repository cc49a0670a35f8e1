"""Telling whether a big dict has been written to, without looking at its entries.

Comparing all of torch's functions takes 120 µs a poll, which would put empty tests over their cost limit.
"""

import functools
import gc
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Protocol


class Counter(Protocol):
    value: int


def write_counter(entries: Mapping[str, object]) -> Counter | None:
    """Its `value` changes with each write to the dict (PEP 509). None where there is none, as from Python 3.14 on.

    The caller must keep the dict alive.
    """
    if sys.implementation.name != "cpython" or not _counts_writes():
        return None
    if type(entries) is MappingProxyType:  # that of a class
        (entries,) = gc.get_referents(entries)
    return _counter_of(entries)


@functools.cache
def _counts_writes() -> bool:
    counter = _counter_of(trial := {"key": 1})
    before = counter.value
    trial["key"] = 2
    return counter.value != before


def _counter_of(entries: Mapping[str, object]) -> Counter:
    import ctypes  # slow to import, but torch has done so by the time this is called

    # A PyDictObject begins with the object's header, `ma_used` and `ma_version_tag`.
    return ctypes.c_uint64.from_address(id(entries) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))
