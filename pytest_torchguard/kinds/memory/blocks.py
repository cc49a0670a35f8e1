"""The host memory that an owner may leave: blocks of ordinary memory, and mapped files."""

from collections.abc import Hashable, Iterable

from pytest_torchguard.kinds.memory.regions import Region
from pytest_torchguard.kinds.memory.search import Buffer
from pytest_torchguard.tracking.tracked import UNOWNED, Creation, Description, Tracked

_WHY_A_NOTE = "it may be a cache that is meant to stay"


def sharing_memory(buffers: list[Buffer]) -> list[list[Buffer]]:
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


class InMemory(Tracked):
    kind = "memory"

    def after_exit(self) -> None:
        return None


class Block(InMemory):
    """One piece of memory, however many tensors and arrays share it."""

    def __init__(self, buffers: list[Buffer], threshold: int) -> None:
        self.buffers = buffers
        self.start, self.size = buffers[0].start, buffers[0].size
        self.shared = any(buffer.shared for buffer in buffers)
        self.least_total = threshold + 1
        self.creation = Creation(UNOWNED)

    def alive(self) -> bool:
        return any(buffer.alive() for buffer in self.buffers)

    def weight(self) -> int:
        return self.size

    def handles(self) -> Iterable[Hashable]:
        return [buffer.handle for buffer in self.buffers]

    def describe(self) -> Description:
        noun = "array" if all(buffer.array for buffer in self.buffers) else "tensor"
        return Description(noun, "host_memory", noun, "still in host memory", size=self.size, note_reason=_WHY_A_NOTE)


class MappedFile(InMemory):
    def __init__(self, region: Region, blocks: list[Block], creation: Creation) -> None:
        self._region = region
        self._blocks = blocks
        self.creation = creation

    def alive(self) -> bool:
        return any(block.alive() for block in self._blocks)

    def weight(self) -> int:
        return self._region.size

    def handles(self) -> Iterable[Hashable]:
        return [handle for block in self._blocks for handle in block.handles()]

    def describe(self) -> Description:
        path, size = self._region.path, self._region.size
        name = path.removesuffix(" (deleted)")
        return Description(name, "mapped_file", "file", "still mapped", path, size=size, note_reason=_WHY_A_NOTE)
