"""Device memory. The allocator's counters are cheap to read, and say when it is worth looking closer."""

from __future__ import annotations

import os
from typing import Any

from pytest_torchguard.kinds.cuda.allocator import Counters, CudaEvent, read_counters
from pytest_torchguard.kinds.cuda.blocks import Blocks
from pytest_torchguard.kinds.cuda.totals import Totals
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked


class DeviceMemory:
    def __init__(self, context: TrackerContext, torch: Any) -> None:
        self._context = context
        self._torch = torch
        #: None while there is nothing to follow, and under an allocator that has no statistics.
        self._follower: Blocks | Totals | None = None
        #: Those of each device, at the last poll.
        self._counters: list[Counters] = []
        self._off_by_variable = False

    def start(self) -> None:
        torch = self._torch
        self._off_by_variable = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ  # older versions tell in no other way
        self._counters = [Counters()] * torch._C._cuda_getDeviceCount()
        if torch._C._cuda_getAllocatorBackend() == "native":
            self._follower = Blocks(self._context, torch)
        elif _has_statistics():
            self._follower = Totals(self._context)
        else:
            self._context.unchecked.add("device memory was not checked, because its allocator has no statistics")

    def _is_caching(self) -> bool:
        """Without caching, an allocation goes straight to the driver, and is in no counter."""
        is_enabled = getattr(self._torch._C, "_cuda_cudaCachingAllocator_is_enabled", None)
        return bool(is_enabled()) if is_enabled else not self._off_by_variable

    def stop(self) -> None:
        if self._follower:
            self._follower.stopped = True

    def total(self) -> int:
        return sum(counters.size for counters in self._counters)

    def poll(self, *, has_new_context: bool) -> list[Tracked]:
        if self._follower is None:
            return []
        if not self._is_caching():
            self._context.unchecked.add("device memory was not checked, because torch's caching allocator is off")
        before, now = self._counters, [read_counters(device) for device in range(len(self._counters))]
        self._counters = now
        left = self._follower.poll(before, now)
        scope = self._context.current
        if not scope.cpu_only:
            return left
        used = [device for device, counters in enumerate(now) if counters.shows_allocation_since(before[device])]
        if has_new_context or not used:  # a new context is a finding already
            return []
        summary = f"memory was allocated on cuda:{used[0]} in a cpu_only test"
        creation = left[0].creation if left else Creation(scope)
        return [CudaEvent(creation, Description("context", "context", summary=summary))]


def _has_statistics() -> bool:
    try:
        read_counters(0)
    except RuntimeError:  # a pluggable allocator, such as RMM's
        return False
    return True
