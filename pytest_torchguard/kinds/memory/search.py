"""Finding the memory of every tensor and array in the process. It walks the whole heap, and runs no user code."""

import gc
import itertools
import mmap
import sys
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from pytest_torchguard.heap.tensors import address_of, all_storages, class_ids, instances

# How many objects have their references listed at one time. This bounds the search's own memory.
_BATCH = 10_000
# The shm tracker puts a subclass in its place.
_MMAP = mmap.mmap.__mro__[-2]


class Buffer(NamedTuple):
    """The data of one storage, or of one array that is no view of another."""

    start: int
    size: int
    handle: Hashable
    #: Whether it is shared memory or an `mmap`, as far as its object tells.
    shared: bool
    #: A weak reference. One of these two is set.
    storage: Any = None
    array: weakref.ref[Any] | None = None

    def alive(self) -> bool:
        return self.array() is not None if self.array else not self.storage.expired()


def live_buffers() -> list[Buffer]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    heap = gc.get_objects() if torch or numpy else []
    return [*(_storages(heap) if torch else ()), *(_arrays(heap, numpy.ndarray) if numpy else ())]


def _storages(heap: list[object]) -> Iterator[Buffer]:
    weak = sys.modules["torch.multiprocessing.reductions"].StorageWeakRef
    for storage in all_storages(heap):
        if storage.device.type == "cpu" and (start := address_of(storage)):
            yield Buffer(start, storage.nbytes(), ("storage", storage._cdata), storage.is_shared(), weak(storage))


def _arrays(heap: list[object], ndarray: Any) -> Iterator[Buffer]:
    arrays, mapped = class_ids(ndarray), class_ids(_MMAP, memoryview)
    roots = {}
    for array in *instances(heap, ndarray), *_unlisted(heap, ndarray):
        while id(type(base := ndarray.base.__get__(array))) in arrays:
            array = base
        roots[id(array)] = array, id(type(base)) in mapped
    for key, (array, shared) in roots.items():
        if ndarray.flags.__get__(array).forc:  # a view made with as_strided() may claim any size
            start = ndarray.__array_interface__.__get__(array)["data"][0]
            yield Buffer(start, ndarray.nbytes.__get__(array), key, shared, array=weakref.ref(array))


def _unlisted(heap: list[object], ndarray: type) -> Iterator[Any]:
    """The collector lists no plain array, nor a dict or tuple of only such things. Their holders lead to them."""
    wanted = {ndarray, dict, tuple}
    seen: set[int] = set()
    for index in range(0, len(heap), _BATCH):
        holders = heap[index : index + _BATCH]
        while holders:
            held = list(itertools.filterfalse(gc.is_tracked, gc.get_referents(*holders)))
            found = itertools.compress(held, map(wanted.__contains__, map(type, held)))
            new = {id(each): each for each in found if id(each) not in seen}
            seen.update(new)
            holders = list(new.values())
            yield from (each for each in holders if type(each) is ndarray)
