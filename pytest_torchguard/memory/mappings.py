"""The files that each owner has mapped, and that are still mapped."""

import bisect
import re
from collections.abc import Callable
from typing import NamedTuple

from pytest_torchguard.model import Owner
from pytest_torchguard.system.backend import Backend

# Shared tensors, semaphores and anonymous shared mappings are of the kind shm. The rest are not files.
_NOT_OURS = ("/dev/shm/torch_", "/dev/shm/sem.", "/dev/zero", "/dev/nvidia")
_LINE = rb"(\w+)-(\w+) r.(.). \w+ \S+ \d+ +(/.*)"


class Mapping(NamedTuple):
    start: int
    end: int
    path: str
    owner: Owner


class Mappings:
    def __init__(self, system: Backend) -> None:
        self._system = system
        self._size = system.sizes().mapped
        self._outside_malloc = 0
        self._lines = system.mappings()
        self.owned: dict[bytes, Mapping] = {}

    def update(self, size: int, owner: Owner | None) -> None:
        """What is new is this owner's.

        It looks only if the total `size` has changed, and not just by `malloc`, which is far cheaper to ask. So if one
        file takes the place of another of the same size, that shows up only with the next change, and is then nobody's.
        """
        if size == self._size:
            return
        outside_malloc, self._size = size - sum(self._system.heap()), size
        if outside_malloc == self._outside_malloc:
            return
        before, self._lines, self._outside_malloc = self._lines, self._system.mappings(), outside_malloc
        gone, new = _files(before - self._lines), _files(self._lines - before)
        for key in gone.keys() - new.keys():
            self.owned.pop(key, None)
        is_a_swap = _total(gone) == _total(new)
        for key, (start, end, path) in new.items():
            if key in gone:  # it was unlinked or renamed
                if known := self.owned.get(key):
                    self.owned[key] = known._replace(path=path)
            elif owner and not is_a_swap:
                self.owned[key] = Mapping(start, end, path, owner)

    def not_open(self) -> list[Mapping]:
        """The kind fd reports the others."""
        targets = set(map(self._system.target, self._system.descriptors())) if self.owned else set()
        return [mapping for mapping in self.owned.values() if mapping.path not in targets]

    def finder(self) -> Callable[[int], Mapping | None]:
        """A function that gives the mapping at an address."""
        ordered = sorted(self.owned.values())

        def at(address: int) -> Mapping | None:
            index = bisect.bisect_right(ordered, address, key=lambda mapping: mapping.end)
            return ordered[index] if index < len(ordered) and ordered[index].start <= address else None

        return at


def _files(lines: set[bytes]) -> dict[bytes, tuple[int, int, str]]:
    """By addresses and inode, those that can hold data: no part of a library, which has code to execute too."""
    rows = [row for line in lines if b"/" in line and (row := re.match(_LINE, line))]
    libraries = {row[4] for row in rows if row[3] == b"x"}
    return {
        row[0][: row.start(4)].rstrip(): (int(row[1], 16), int(row[2], 16), path)
        for row in rows
        if row[4] not in libraries and not (path := row[4].decode(errors="replace")).startswith(_NOT_OURS)
    }


def _total(files: dict[bytes, tuple[int, int, str]]) -> int:
    return sum(end - start for start, end, _ in files.values())
