"""Which addresses the process has gained and lost. A tensor on a newly gained address must itself be new."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from pytest_torchguard.system.backend import Backend


class Region(NamedTuple):
    start: int
    end: int
    #: That of the mapped file. 0 for ordinary memory.
    inode: int
    path: str

    @property
    def size(self) -> int:
        return self.end - self.start


def total(regions: Iterable[Region], *, of_files: bool) -> int:
    return sum(region.size for region in regions if bool(region.inode) == of_files)


def overlapping(regions: list[Region], start: int, end: int) -> list[Region]:
    """`regions` is sorted, and none of them overlaps another."""
    first = bisect.bisect_right(regions, start, key=lambda region: region.end)
    return regions[first : bisect.bisect_left(regions, end, key=lambda region: region.start)]


def without(regions: list[Region], others: list[Region]) -> list[Region]:
    """The parts of `regions` that `others` do not cover with the same file. Both are sorted."""
    left = []
    for region in regions:
        start = region.start
        for other in overlapping(others, region.start, region.end):
            if other.inode == region.inode:
                left.append(region._replace(start=start, end=other.start))
                start = other.end
        left.append(region._replace(start=start))
    return [region for region in left if region.size > 0]


def _parse(lines: Iterable[bytes]) -> list[Region]:
    """The regions that can hold data: not reserved addresses, and no part of a library."""
    rows = [line.decode(errors="replace").split(maxsplit=5) for line in lines]
    libraries = {inode for _, access, _, _, inode, *_ in rows if "x" in access} - {"0"}
    regions = []
    for addresses, access, _, _, inode, *path in rows:
        if access.startswith("r") and inode not in libraries:
            start, end = addresses.split("-")
            regions.append(Region(int(start, 16), int(end, 16), int(inode), "".join(path)))
    return sorted(regions)


class AddressSpace:
    def __init__(self, system: Backend) -> None:
        self._system = system
        self._size = system.mapped_size()
        self._lines = system.mappings()

    def changes(self) -> tuple[list[Region], list[Region]] | None:
        """The regions gained and those lost since the last answer.

        None while the total size is the same, which is hundreds of times cheaper to ask. So if one region takes the
        place of another of the same size, both show up only with the next change.
        """
        size = self._system.mapped_size()
        if size == self._size:
            return None
        before, self._lines, self._size = self._lines, self._system.mappings(), size
        added, removed = _parse(self._lines - before), _parse(before - self._lines)
        return without(added, removed), without(removed, added)
