"""Host memory in live tensors and arrays, and the files that they map.

No allocation is recorded. Each poll notes the addresses that the process has gained while an owner ran. Only if many
of them are still there at the check is the heap searched, and the tensors and arrays found on them are that owner's.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pytest_torchguard.kinds.memory.regions import AddressSpace, Region, overlapping, total, without
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, Hint, OwnerScope, Tracked

if TYPE_CHECKING:
    from pytest_torchguard.kinds.memory.blocks import Block

# Shared tensors, semaphores and anonymous shared mappings are of the kind shm. The rest are not files.
_NOT_OURS = ("/dev/shm/torch_", "/dev/shm/sem.", "/dev/zero", "/dev/nvidia", "anon_inode:")


class Gain(Hint):
    """The addresses that the process gained while one scope ran, and still has."""

    kind = "memory"

    def __init__(self, tracker: HostMemory, scope: OwnerScope) -> None:
        self._tracker = tracker
        self._threshold = tracker.context.options.size_threshold
        self.creation = Creation(scope)
        self.regions: list[Region] = []
        #: The older memory that went meanwhile. It is taken off, in case an earlier owner's swap shows up only now.
        self._freed = 0

    def update(self, gained: list[Region], lost: list[Region]) -> None:
        """Record what has changed while the scope ran."""
        self._freed += total(without(lost, self.regions), of_files=False)
        if total(gained, of_files=True) == total(lost, of_files=True):  # an earlier owner may have swapped them
            gained = [region for region in gained if not region.inode]
        # Tests run between a fixture's set-up and its check, and reuse whatever the fixture has freed on the heap.
        skipped = (*_NOT_OURS, "[heap]") if self.creation.scope.owner.type == "fixture" else _NOT_OURS
        gained = [region for region in gained if not region.path.startswith(skipped)]
        self.regions = sorted(without(self.regions, lost) + gained)

    def _is_large(self) -> bool:
        # Half, because the allocator may have put a part into memory that it had already.
        return total(self.regions, of_files=False) - self._freed > self._threshold / 2

    def alive(self) -> bool:
        return self.creation.scope.open and (self._is_large() or any(region.inode for region in self.regions))

    def _files(self) -> set[str]:
        """The mapped files, but for those that are also open: the kind fd reports them."""
        system = self._tracker.context.system
        mapped = {region.path for region in self.regions if region.inode}
        return mapped - set(map(system.target, system.descriptors())) if mapped else mapped

    def search(self) -> list[Tracked]:
        files, scope = self._files(), self.creation.scope
        if not (files or self._is_large()):
            return []
        from pytest_torchguard.kinds.memory.blocks import MappedFile

        found: list[Tracked] = []
        in_files: dict[Region, list[Block]] = collections.defaultdict(list)
        for block in self._tracker.blocks():
            taken_by = block.creation.scope
            regions = overlapping(self.regions, block.start, block.start + block.size)
            if not regions or taken_by.open or taken_by.owner == scope.owner:
                continue
            block.creation = Creation(scope)
            if not regions[0].inode:
                found.append(block)
            elif regions[0].path in files:
                in_files[regions[0]].append(block)
        if sum(block.weight() for block in found) - self._freed <= self._threshold:
            found = []
        return found + [MappedFile(region, blocks, Creation(scope)) for region, blocks in in_files.items()]


class HostMemory(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._addresses = AddressSpace(context.system)
        self._gains: dict[OwnerScope, Gain] = {}
        #: What the last search found, by start and size.
        self._blocks: dict[tuple[int, int], Block] = {}
        self._with_arrays: list[Block] = []

    def level(self) -> int:
        return self.context.system.resident_size()

    def poll(self) -> Iterable[Tracked]:
        if (changes := self._addresses.changes()) is None:
            return ()
        gained, lost = changes
        running, new = self.context.current, []
        self._gains = {scope: gain for scope, gain in self._gains.items() if scope.open}
        if running.guarded and running not in self._gains:
            new.append(self._gains.setdefault(running, Gain(self, running)))
        for scope, gain in self._gains.items():
            if scope is running:
                gain.update(gained, lost)
            else:
                gain.regions = without(gain.regions, lost)
        return new

    def blocks(self) -> list[Block]:
        """Search the heap. A block that the last search found too is the same object again."""
        from pytest_torchguard.kinds.memory.blocks import Block, sharing_memory  # a clean run needs none of these
        from pytest_torchguard.kinds.memory.search import live_buffers

        self._let_go_of_arrays()
        self.context.after_check.append(self._let_go_of_arrays)
        known, self._blocks = self._blocks, {}
        for buffers in sharing_memory(live_buffers()):
            key = buffers[0].start, buffers[0].size
            block = known.get(key)
            # Between searches, an array is known only by its place.
            if block is None or not (block.alive() or all(buffer.array for buffer in buffers)):
                block = Block(buffers, self.context.options.size_threshold)
            block.buffers = buffers
            self._blocks[key] = block
            if any(buffer.array for buffer in buffers):
                self._with_arrays.append(block)
        return list(self._blocks.values())

    def search(self) -> Iterable[Tracked]:
        return [block for block in self.blocks() if not block.shared]

    def _let_go_of_arrays(self) -> None:
        # numpy refuses to resize an array that has a weak reference. So it counts as gone until the next search.
        while self._with_arrays:
            block = self._with_arrays.pop()
            block.buffers = [buffer for buffer in block.buffers if not buffer.array]


KIND = Kind(
    "memory",
    HostMemory,
    counts_bytes=True,
    in_children="never",
    timeline_title="Host memory",
    kept_on_self="note",
    advice={
        "host_memory": "Drop it, or keep it in a fixture. To record a loss without its graph, keep loss.item().",
        "mapped_file": "Drop the tensor or array, or keep a copy of it. The file stays mapped for as long as it lives.",
    },
)
