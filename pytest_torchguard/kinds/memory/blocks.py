"""Every tensor and array in host memory, for `assert_steady`, which must see even four bytes more."""

import gc
import itertools
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import is_a
from pytest_torchguard.heap.sizes import array_data
from pytest_torchguard.heap.tensors import all_storages, host_data, instances
from pytest_torchguard.kinds.memory import MAY_BE_A_CACHE
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import UNOWNED, Creation, Description, Tracked

# How many objects have their references listed at one time. This bounds the search's own memory.
_BATCH = 10_000


class Buffer(NamedTuple):
    """The data of one storage, or of one array that is no view of another."""

    start: int
    size: int
    #: Whether it is shared memory or an `mmap`, which other kinds report.
    shared: bool
    handle: Hashable
    #: A weak reference. One of these two is set.
    storage: Any = None
    array: weakref.ref[Any] | None = None

    def alive(self) -> bool:
        return self.array() is not None if self.array else not self.storage.expired()


class Block(Tracked):
    """One piece of memory, however many tensors and arrays share it."""

    kind = "memory"

    def __init__(self, buffers: list[Buffer], threshold: int) -> None:
        self.buffers = buffers
        self.least_total = threshold + 1
        self._size = buffers[0].size
        self.creation = Creation(UNOWNED)

    def alive(self) -> bool:
        return any(buffer.alive() for buffer in self.buffers)

    def weight(self) -> int:
        return self._size

    def handles(self) -> Iterable[Hashable]:
        return [buffer.handle for buffer in self.buffers]

    def after_exit(self) -> None:
        return None

    def describe(self) -> Description:
        noun = "array" if all(buffer.array for buffer in self.buffers) else "tensor"
        state = "still in host memory"
        return Description(noun, "host_memory", noun, state, size=self._size, note_reason=MAY_BE_A_CACHE)


class Blocks:
    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        #: What the last search found, by start and size.
        self._found: dict[tuple[int, int], Block] = {}

    def search(self) -> list[Block]:
        """A block that the last search found too is the same object again."""
        self._let_go_of_arrays()
        self._context.after_check.append(self._let_go_of_arrays)
        known, self._found = self._found, {}
        for buffers in _sharing_memory(_live_buffers()):
            key = buffers[0].start, buffers[0].size
            block = known.get(key)
            # Between searches, an array is known only by its place.
            if block is None or not (block.alive() or all(buffer.array for buffer in buffers)):
                block = Block(buffers, self._context.options.size_threshold)
            block.buffers, self._found[key] = buffers, block
        return [block for block in self._found.values() if not any(buffer.shared for buffer in block.buffers)]

    def _let_go_of_arrays(self) -> None:
        # numpy refuses to resize an array that has a weak reference. So it counts as gone until the next search.
        for block in self._found.values():
            block.buffers = [buffer for buffer in block.buffers if not buffer.array]


def _sharing_memory(buffers: Iterable[Buffer]) -> list[list[Buffer]]:
    """Group each buffer with those inside it, as a tensor is inside the array that it was made from."""
    groups: list[list[Buffer]] = []
    end = 0
    for buffer in sorted(buffers, key=lambda buffer: (buffer.start, -buffer.size)):
        if buffer.start < end:
            groups[-1].append(buffer)
        elif buffer.size:
            groups.append([buffer])
            end = buffer.start + buffer.size
    return groups


def _live_buffers() -> Iterator[Buffer]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    heap = gc.get_objects() if torch or numpy else []
    for storage in all_storages(heap) if torch else ():
        if data := host_data(storage):
            weak = sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(storage)
            yield Buffer(*data, ("storage", storage._cdata), weak)
    yield from _arrays(heap, numpy.ndarray) if numpy else ()


def _arrays(heap: list[object], ndarray: Any) -> Iterator[Buffer]:
    for array in *instances(heap, ndarray), *_unlisted(heap, ndarray):
        while is_a(base := ndarray.base.__get__(array), ndarray):
            array = base
        if data := array_data(array):
            yield Buffer(*data, id(array), array=weakref.ref(array))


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
