"""Telling whether a big dict has been written to, without looking at its entries."""

import gc
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Protocol


class Counter(Protocol):
    value: int


def write_counter(entries: Mapping[str, object]) -> Counter | None:
    """Its `value` changes with each write to the dict (PEP 509). None from Python 3.14 on, which has dropped it.

    The caller must keep the dict alive.
    """
    import ctypes  # slow to import, but torch has done so by the time this is called

    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        return None
    if type(entries) is MappingProxyType:  # that of a class
        (entries,) = gc.get_referents(entries)
    # A PyDictObject begins with the object's header, `ma_used` and `ma_version_tag`.
    return ctypes.c_uint64.from_address(id(entries) + object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t))
