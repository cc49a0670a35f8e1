"""What has each holder gained since the last look, and through which tests?"""

import collections
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_torchguard.heap.paths import ReferencePath, follow, reference_path
from pytest_torchguard.heap.roots import Root
from pytest_torchguard.heap.sizes import Measured, SizeWalk
from pytest_torchguard.memory.bounded import Ends, ends_of_largest, is_full
from pytest_torchguard.memory.mappings import Mapping, Mappings
from pytest_torchguard.memory.shares import explain
from pytest_torchguard.memory.totals import Gain, Shares, Totals
from pytest_torchguard.model import grouped

#: In bytes. Most globals are smaller, and are not remembered.
_SMALL = 4096


class Place(NamedTuple):
    """A global, or all that one test function has of one sort, such as its parameters."""

    key: str
    roots: list[Root]
    #: If set, only this function's tests can have filled it.
    function: str = ""
    #: "meant" is for what is meant to hold memory, as a fixture is. "instances" are all objects of one class.
    sort: Literal["project", "meant", "library", "instances"] = "project"

    @property
    def is_watched(self) -> bool:
        """Whether every look measures it, from before the first test on."""
        return self.sort in ("project", "meant")


class Added(NamedTuple):
    size: int
    #: The path to the largest new object, and the sorts of object that make up much of the size.
    path: ReferencePath
    sorts: tuple[str, ...]


@dataclass(eq=False)
class Holder:
    """It keeps no object of the tests."""

    key: str
    is_meant: bool = False
    sizes: collections.Counter[str] = field(default_factory=collections.Counter)
    large: set[tuple[int, int]] = field(default_factory=set)
    opaque_count: float = 0
    shares: Shares = field(default_factory=collections.Counter)
    #: For each function that has a share, what it has added.
    added: dict[str, Added] = field(default_factory=dict)
    #: The id of the last object on the latest such path that is no string or bytes, which no walk looks for.
    handle: int = 0
    #: Of that path. See `bounded.py`.
    is_full: bool = False
    ends: Ends = field(default_factory=Ends)
    drops_items: bool = False
    #: The path to an object that does not tell its size, and the tests that grew while it gained such objects.
    opaque_path: ReferencePath | None = None
    suspects: set[Gain] = field(default_factory=set)

    def is_bounded(self, threshold: int) -> bool:
        return self.is_full or (self.drops_items and max(self.shares.values()) <= threshold)


class _Found(NamedTuple):
    """A place as a look has found it."""

    place: Place
    measured: Measured
    walk: SizeWalk

    def path_to(self, item: object) -> ReferencePath:
        chain = self.walk.chain_to(item)
        return reference_path(next(root.name for root in self.place.roots if root.value is chain[0]), follow(chain))


class Holders:
    def __init__(self, totals: Totals, mappings: Mappings, threshold: int) -> None:
        self._totals = totals
        self._mappings = mappings
        self._threshold = threshold
        self.known: dict[str, Holder] = {}
        #: The path to a tensor or an array in each mapping that had one at the last look.
        self.mapped: dict[Mapping, ReferencePath] = {}
        #: How many objects all looks have visited.
        self.visited = 0

    def look(self, places: list[Place]) -> None:
        """The first look finds no gains to share out, and so only notes what is there before the tests."""
        modules = {root.module for place in places if place.is_watched for root in place.roots}
        walk = SizeWalk(modules.__contains__, self._mappings.finder())
        found, self.mapped = dict[Holder, _Found](), {}
        for place in places:
            if place.sort == "instances" and id(type(place.roots[0].value)) in walk.sampled:
                continue  # those that the walk has not met may have been counted all the same
            known = self.known[place.key].large if place.key in self.known else ()
            now = _Found(place, walk.measure([root.value for root in place.roots], known), walk)
            for mapping, item in now.measured.mapped.items() if place.sort != "meant" else ():
                self.mapped.setdefault(mapping, now.path_to(item))
            if self._counts(place, now.measured):
                found[self.known.setdefault(place.key, Holder(place.key, place.sort == "meant"))] = now
        self._share_out(found)
        self.known = {holder.key: holder for holder in found}
        self.visited += walk.visited

    def _share_out(self, found: dict[Holder, _Found]) -> None:
        totals, released = self._totals, Shares()
        changes = {holder: -holder.sizes.total() for holder in self.known.values()}
        changes |= {holder: changes[holder] + now.measured.sizes.total() for holder, now in found.items()}
        for holder in (holder for holder, change in changes.items() if change < 0):
            released += self._release(holder, -changes[holder])
        # What one holder has let go of may have passed to another.
        recent = list(totals.risen | dict.fromkeys(released))
        candidates = collections.defaultdict(list, {"": recent} | grouped(recent, lambda gain: gain.function))
        for holder in sorted(found, key=lambda holder: (not found[holder].place.function, -changes[holder])):
            place = found[holder].place
            of_tests = (gain for gain in totals.gains.values() if gain.owner.type == "test" and gain.unexplained)
            gains = candidates[place.function] if place.is_watched else of_tests
            size, variable = changes[holder], place.roots[0].variable
            shares = explain(totals, size, gains, holder.shares, variable) if size > self._threshold / 1000 else {}
            _add(holder, shares, found[holder])
        for gain, size in released.items():
            totals.change(gain, size=-min(size, gain.unexplained))
        totals.risen = {}
        for holder, now in found.items():
            if now.place.sort == "project" and now.measured.opaque_count > holder.opaque_count:
                self._suspect(holder, candidates[now.place.function], now)
            holder.sizes, holder.large = now.measured.sizes, now.measured.large
            holder.opaque_count = now.measured.opaque_count

    def _counts(self, place: Place, measured: Measured) -> bool:
        size = measured.sizes.total()
        if not (place.is_watched or place.key in self.known):  # it may always have been that large
            return self._threshold / 2 <= size <= 1.25 * self._totals.all_unexplained
        return size >= _SMALL or measured.opaque_count > 0

    def _release(self, holder: Holder, size: int) -> Shares:
        """Take it off the shares that the readings have seen go, and then off the oldest."""
        released = Shares()
        for gain, share in sorted(holder.shares.items(), key=lambda each: each[0].size >= each[0].explained / 2):
            released[gain] = min(share, size)
            size -= released[gain]
            self._totals.change(gain, explained=-released[gain])
        holder.shares -= released
        return +released

    def _suspect(self, holder: Holder, gains: list[Gain], now: _Found) -> None:
        """Only if it has gained about one such object for each test that grew, or more."""
        grown = [gain for gain in gains if gain.owner.type == "test" and gain.unexplained > self._threshold / 100]
        if grown and (most := max(grown, key=lambda gain: gain.unexplained)).unexplained > self._threshold:
            grown = [gain for gain in grown if gain.function == most.function]
        if grown and now.measured.opaque_count - holder.opaque_count >= len(grown) / 2:
            holder.suspects.update(grown)
            holder.opaque_path = now.path_to(now.measured.opaque)


def _add(holder: Holder, shares: dict[Gain, int], now: _Found) -> None:
    holder.shares.update(shares)
    if not holder.shares or now.measured.largest is None:
        return
    chain = now.walk.chain_to(now.measured.largest)
    ends = ends_of_largest(chain)
    holder.drops_items |= ends.has_dropped_items_of(holder.ends)
    holder.is_full = is_full(chain)
    if not shares:
        return
    grown, by_function = now.measured.sizes - holder.sizes, collections.Counter[str]()
    sorts = tuple(sort for sort, size in grown.most_common() if size >= grown.total() / 4)
    path = now.path_to(now.measured.largest)
    for gain, size in shares.items():
        by_function[gain.function] += size
    for function, size in by_function.items():
        if function not in holder.added or size >= holder.added[function].size:
            holder.added[function] = Added(size, path, sorts)
    holder.ends, holder.handle = ends, id(chain[-2] if chain[1:] and type(chain[-1]) in (str, bytes) else chain[-1])
