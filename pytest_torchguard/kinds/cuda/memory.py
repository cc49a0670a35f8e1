"""Device memory, block by block."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from pytest_torchguard.system.source_files import CodeOrigin, RawFrame
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tensors import GRAPH, addresses_of_tensors
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Rank, Tracked

_MIB = 1 << 20
# The defaults of cuBLAS before Hopper and since, and of cuBLASLt.
_WORKSPACE_SIZES = {8_519_680, 32 * _MIB, _MIB}


class _Block(NamedTuple):
    device: int
    address: int
    size: int
    stack: tuple[RawFrame, ...]


class _OnDevice(Tracked):
    kind = "cuda"
    rank = Rank.MEMORY

    def __init__(self, memory: DeviceMemory, creation: Creation) -> None:
        self._memory = memory
        self.creation = creation


class LiveBlock(_OnDevice):
    def __init__(self, memory: DeviceMemory, block: _Block, warn_reason: str) -> None:
        super().__init__(memory, Creation(memory.context.current, block.stack))
        self._block = block
        self._warn_reason = warn_reason

    def alive(self) -> bool:
        return self._block in self._memory.blocks(self._block.device)

    def describe(self) -> Description:
        device, _, size, _ = self._block
        noun, state = "device memory block", f"still allocated on cuda:{device}"
        return Description("memory", "device_memory", noun, state, size=size, warn_reason=self._warn_reason)

    def handles(self) -> Iterable[Hashable]:
        return ("address", self._block.address), GRAPH

    def weight(self) -> int:
        return self._block.size


class RaisedTotal(_OnDevice):
    """All that can be said under an allocator without snapshots."""

    def __init__(self, memory: DeviceMemory, device: int, before: int, after: int) -> None:
        super().__init__(memory, Creation(memory.context.current))
        self._device = device
        self._before = before
        self._after = after

    def weight(self) -> int:
        return min(self._memory.counters(self._device).size, self._after) - self._before

    def alive(self) -> bool:
        return self.weight() > 0

    def describe(self) -> Description:
        size, device = self.weight(), self._device
        note = ("note", "this allocator has no snapshots, so only totals were compared")
        warn_reason = "this is the size of cuBLAS workspaces" if any(size % s == 0 for s in _big_workspaces()) else ""
        noun, state = "rise in device memory", f"left on cuda:{device}"
        return Description("memory", "device_memory", noun, state, size=size, warn_reason=warn_reason, details=(note,))

    def handles(self) -> Iterable[Hashable]:
        return [("device", self._device)]


def _workspace_sizes() -> set[int]:
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    sizes = {sum(int(kib) * 1024 * int(count) for kib, count in pairs)}
    if (kib := os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")).isdigit():
        sizes.add(int(kib) * 1024)
    return (_WORKSPACE_SIZES | sizes) - {0}


def _big_workspaces() -> set[int]:
    return _workspace_sizes() - {_MIB}


class _Counters(NamedTuple):
    allocations: int = 0
    frees: int = 0
    size: int = 0


class DeviceMemory:
    def __init__(self, context: TrackerContext, torch: Any) -> None:
        self.context = context
        self._torch = torch
        self._has_snapshots = True
        self._polled: dict[int, _Counters] = {}
        self._seen: dict[int, set[_Block]] = {}
        self._workspaces: dict[int, set[_Block]] = {}
        self._snapshots: dict[int, tuple[_Counters, set[_Block]]] = {}
        self._forgotten = False

    def total(self) -> int:
        return sum(counters.size for counters in self._polled.values())

    def record_stacks(self) -> None:
        """Have the allocator note each block's Python stack, unless the user is recording already."""
        torch = self._torch
        self._has_snapshots = torch.cuda.get_allocator_backend() == "native"
        if not self._has_snapshots:
            return
        if not hasattr(torch._C, "_cuda_isHistoryEnabled"):  # torch 2.0, which has one mode only
            torch._C._cuda_recordMemoryHistory(True, True, False, 1, False)
        elif not torch._C._cuda_isHistoryEnabled():
            torch.cuda.memory._record_memory_history("state", context="state", stacks="python")

    def forget(self) -> None:
        """After a sticky error nothing more is asked, or blamed."""
        self._forgotten = True

    def counters(self, device: int) -> _Counters:
        if self._forgotten:
            return _Counters()
        stats = self._torch._C._cuda_memoryStats(device)
        count = stats["allocation"]["all"]
        return _Counters(count["allocated"], count["freed"], stats["allocated_bytes"]["all"]["current"])

    def blocks(self, device: int) -> set[_Block]:
        """The allocated blocks. The costly snapshot is taken only if the counters leave it open."""
        counters = self.counters(device)
        if device not in self._snapshots or self._snapshots[device][0] != counters:
            workspaces = self._workspaces.setdefault(device, set())
            if counters.size == sum(block.size for block in workspaces):
                blocks = set(workspaces)
            else:
                blocks = set(self._snapshot(device)) if counters.size else set()
                workspaces &= blocks
            self._snapshots[device] = counters, blocks
        return self._snapshots[device][1]

    def _snapshot(self, device: int) -> Iterator[_Block]:
        code_origin = self.context.sources.code_origin
        for segment in self._torch.cuda.memory_snapshot():
            address = segment["address"]
            for block in segment["blocks"] if segment["device"] == device else ():
                if block["state"] == "active_allocated":
                    frames = (block.get("history") or [block])[0].get("frames", ())  # "history" in torch 2.0
                    stack = tuple(
                        (frame["filename"], frame["line"], frame["name"])
                        for frame in frames
                        if frame["filename"].endswith((".py", ">"))  # the user may record C++ frames too
                        and code_origin(frame["filename"]) is not CodeOrigin.PLUGIN
                    )
                    yield _Block(device, address, block.get("requested_size") or block["size"], stack)
                address += block["size"]

    def poll(self, devices: list[int], use_reported: bool) -> list[Tracked]:
        """`use_reported`: this owner's use of CUDA has been reported already."""
        if self._has_snapshots and hasattr(self._torch._C, "_cuda_isHistoryEnabled"):
            self.record_stacks()  # a test that recorded its own history has switched ours off
        found: list[Tracked] = []
        for device in devices:
            before, now = self._polled.get(device, _Counters()), self.counters(device)
            self._polled[device] = now
            allocated = now.allocations != before.allocations or now.size > before.size
            if not allocated:
                continue
            if self._has_snapshots:
                left = list(self._new_blocks(device))
            else:
                left = [RaisedTotal(self, device, before.size, now.size)] if now.size > before.size else []
            if not self.context.current.cpu_only:
                found += left
            elif not use_reported:
                summary = f"memory was allocated on cuda:{device} in a cpu_only test"
                creation = left[0].creation if left else Creation(self.context.current)
                found.append(Event("cuda", creation, Description("context", "context", summary=summary)))
        return found

    def _new_blocks(self, device: int) -> Iterator[Tracked]:
        seen, blocks = self._seen.get(device, set()), self.blocks(device)
        self._seen[device] = blocks
        new, sizes = sorted(blocks - seen), _workspace_sizes()
        # A workspace is known by its size, and by having no tensor.
        tensors = addresses_of_tensors(gc.get_objects()) if any(block.size in sizes for block in new) else set()
        for block in new:
            if block.size in sizes and block.address not in tensors:
                self._workspaces[device].add(block)
            # A graph keeps the state of the random generator for its replays.
            elif not (block.stack and block.stack[0][2] == "capture_begin"):
                in_thread = not block.stack or block.stack[-1][2] == "_bootstrap"
                unsure = in_thread and self.context.other_owners_have_threads()
                yield LiveBlock(self, block, "another test's thread may have made it" if unsure else "")
