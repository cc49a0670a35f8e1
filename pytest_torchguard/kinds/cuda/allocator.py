"""The counters of torch's allocator, and what all that is found on a device has in common."""

import sys
from typing import NamedTuple

from pytest_torchguard.tracking.tracked import Creation, Description, Event, PartType, Tracked

_UNHELD = "no object of yours or of a library's was found to hold it"
_UNHELD_FIX = (
    "If it grows with each call, which leak_guard.assert_steady(step) checks, free it in the native code that made it. "
    "Otherwise do nothing: torch keeps cuBLAS workspaces and the like for reuse."
)


class Counters(NamedTuple):
    allocations: int = 0
    frees: int = 0
    #: The bytes that are allocated now.
    size: int = 0

    def shows_allocation_since(self, before: "Counters") -> bool:
        # reset_accumulated_memory_stats() sets the count to 0, and cudaMallocAsync leaves it there.
        return self.allocations not in (0, before.allocations) or self.size > before.size


def read_counters(device: int) -> Counters:
    stats = sys.modules["torch"]._C._cuda_memoryStats(device)
    count = stats["allocation"]["all"]
    return Counters(count["allocated"], count["freed"], stats["allocated_bytes"]["all"]["current"])


class CudaEvent(Event):
    def __init__(self, creation: Creation, description: Description) -> None:
        super().__init__("cuda", creation, description)

    def after_exit(self) -> None:
        return None  # the context goes with its process, and so does whatever was wrong with it


class OnDevice(Tracked):
    kind = "cuda"
    part_type = PartType.MEMORY

    def counted_as(self) -> None:
        return None

    def _description(self, noun: str, state: str) -> Description:
        return Description(
            "memory", "device_memory", noun, state, size=self.weight(), unheld_reason=_UNHELD, unheld_fix=_UNHELD_FIX
        )
