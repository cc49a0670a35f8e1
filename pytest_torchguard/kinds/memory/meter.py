"""How much host memory is in use. That is not the process's size, which also has what the allocator keeps free.

`malloc` tells what it has in use. Python's small objects, and allocators such as pyarrow's, show only in the process's
size: they are whatever it gains in RAM that `malloc` has not taken.
"""

import sys
from typing import NamedTuple

from pytest_torchguard.tracking.context import TrackerContext, full_collections


class Reading(NamedTuple):
    #: These are in bytes. The last is the part of `in_use` of which the allocator says so itself.
    in_use: int
    resident: int
    in_malloc: int
    #: How many small objects Python has.
    objects: int
    full_collections: int

    @property
    def free(self) -> int:
        return self.resident - self.in_use


class Meter:
    def __init__(self, context: TrackerContext) -> None:
        self._system = context.system
        heap, self._resident = self._system.heap(), self._system.sizes().resident
        self._taken = sum(heap)
        #: What `malloc` has taken, and is not in RAM: nobody has written to it yet, or it was trimmed.
        self._untouched = max(0, self._taken - self._resident)
        self._elsewhere = max(0, self._resident - self._taken)

    def read(self) -> Reading:
        heap, resident = self._system.heap(), self._system.sizes().resident
        taken = sum(heap) - self._taken
        other = resident - self._resident - taken
        touched = min(other, self._untouched) if other > 0 else -min(-other, max(taken, 0))
        self._untouched -= touched
        self._elsewhere += other - touched
        self._taken, self._resident = sum(heap), resident
        return Reading(heap.used + self._elsewhere, resident, heap.used, sys.getallocatedblocks(), full_collections())

    def trim(self) -> None:
        """Give the free pages back."""
        before = self.read().resident
        self._system.trim_heap()
        self._taken, taken = sum(self._system.heap()), self._taken
        self._resident = self._system.sizes().resident
        self._untouched += max(0, (before - self._resident) - (taken - self._taken))
