"""Device memory block by block, from the snapshots of torch's own allocator."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Hashable, Iterable
from typing import Any

from pytest_torchguard.heap.tensors import GRAPH
from pytest_torchguard.kinds.cuda.allocator import Counters, OnDevice, read_counters
from pytest_torchguard.system.source_files import CodeOrigin, RawFrame, SourceFiles
from pytest_torchguard.tracking.context import TrackerContext, collector_paused
from pytest_torchguard.tracking.singletons import matches_any
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

#: Where torch allocates what it keeps for reuse. A block from there that nobody else holds is not worth a note.
_KEPT_FOR_REUSE = (
    "*/torch/nn/modules/rnn.py:forward",  # cuDNN's dropout state, made anew after each seeding
    "*/torch/cuda/graphs.py:capture_begin",  # a graph's random state
    "*/torch/_dynamo/convert_frame.py:*",  # the constants of compiled code
    "*/torch/_inductor/cudagraph_trees.py:*",  # the inputs and outputs of its graphs
)
#: Frames as a snapshot has them, the innermost first.
_Frames = list[dict[str, Any]]


class Block(OnDevice):
    def __init__(self, blocks: Blocks, device: int, address: int, entry: dict[str, Any]) -> None:
        """`entry` is the block as a snapshot lists it."""
        context = blocks.context
        self._blocks = blocks
        self.device = device
        self.start = address
        self._size: int = entry["requested_size"]
        self._frames = _up_to_test_runner(entry.get("frames", []), context.sources)
        stack: tuple[RawFrame, ...] = tuple(
            (frame["filename"], frame["line"], frame["name"])
            for frame in self._frames
            if frame["filename"].endswith((".py", ">"))  # the user may record C++ frames too
            and context.sources.code_origin(frame["filename"]) is not CodeOrigin.PLUGIN
        )
        self.creation = Creation(context.current, stack)
        maybe_in_thread = not stack or stack[-1][2] == "_bootstrap"
        self._may_be_anothers = maybe_in_thread and context.other_owners_have_threads()

    def matches(self, entry: dict[str, Any]) -> bool:
        """Whether a later snapshot's entry for this address is still this block. A freed address is used again."""
        if self._size != entry["requested_size"]:
            return False
        frames = self._frames
        return entry.get("frames", [])[: len(frames)] == frames if frames else not entry.get("frames")

    def alive(self) -> bool:
        return self._blocks.still_has(self)

    def describe(self) -> Description:
        return self._description("device memory block", f"still allocated on cuda:{self.device}")._replace(
            warn_reason="another test's thread may have made it" if self._may_be_anothers else "",
            expected_if_unheld=self._made_where_torch_keeps(),
        )

    def _made_where_torch_keeps(self) -> bool:
        sources = self._blocks.context.sources
        for file, _, function in self.creation.stack:
            if sources.code_origin(file) is CodeOrigin.USER:
                break
            if matches_any(f"{sources.short(file)}:{function}", _KEPT_FOR_REUSE):
                return True
        return False

    def handles(self) -> Iterable[Hashable]:
        return ("address", self.start), GRAPH

    def weight(self) -> int:
        return self._size


class Blocks:
    def __init__(self, context: TrackerContext, torch: Any) -> None:
        self.context = context
        self.stopped = False
        self._torch = torch
        self._record = torch.cuda.memory._record_memory_history
        self._can_record = _records_safely(torch.__version__)
        self._snapshot = torch.cuda.memory.memory_snapshot
        if "include_traces" in inspect.signature(self._snapshot).parameters:  # the user may be recording millions
            self._snapshot = functools.partial(self._snapshot, include_traces=False)
        #: By address, as of the last snapshot, and the counters of each device just before that snapshot.
        self._live: dict[int, Block] = {}
        self._counters = [Counters()] * torch._C._cuda_getDeviceCount()
        self._new: list[Tracked] = []
        self._record_stacks()

    def _record_stacks(self) -> None:
        """Have the allocator note each block's Python stack, unless the user is recording already."""
        if self._can_record and not self._torch._C._cuda_isHistoryEnabled():
            self._record("state", context="state", stacks="python")

    def poll(self, before: list[Counters], now: list[Counters]) -> list[Tracked]:
        self._record_stacks()  # a test that recorded its own history has switched ours off
        if now != self._counters:
            with self.context.clock.paused():  # the first snapshot imports torch's compiler
                self._update(now)
        new, self._new = self._new, []
        return new

    def still_has(self, block: Block) -> bool:
        if self.stopped or self._live.get(block.start) is not block:
            return False
        if read_counters(block.device) != self._counters[block.device]:
            self._update([read_counters(device) for device in range(len(self._counters))])
        return self._live.get(block.start) is block

    @collector_paused()  # a snapshot has thousands of dicts, which would set off collections
    def _update(self, counters: list[Counters]) -> None:
        """Take a snapshot. This runs for every test that allocates, so it does little for a block that it knows."""
        known, live = self._live, {}
        allocated = any(map(Counters.shows_allocation_since, counters, self._counters))
        for segment in self._snapshot() if any(each.size for each in counters) else ():
            address = segment["address"]
            for entry in segment["blocks"]:
                if entry["state"] == "active_allocated":
                    block = known.get(address)
                    if block is None or (allocated and not block.matches(entry)):
                        block = Block(self, segment["device"], address, entry)
                        self._new.append(block)
                    live[address] = block
                address += entry["size"]
        self._live, self._counters = live, counters


def _records_safely(version: str) -> bool:
    """Before 2.11, recording takes the GIL in every thread that allocates, which can deadlock (pytorch#174293)."""
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 11)


def _up_to_test_runner(frames: _Frames, sources: SourceFiles) -> _Frames:
    """Most of a stack is pytest's, which is the same for every block and slow to compare."""
    for index, frame in enumerate(frames):
        if sources.short(frame["filename"]).startswith("site-packages/pluggy/"):
            return frames[:index]
    return frames
