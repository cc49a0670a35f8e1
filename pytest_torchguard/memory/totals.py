"""How much more memory is in use for each owner, less what has been given back since. It needs no search.

A reading tells how much was freed, but not whose it was. So that is a guess at first, which a search may put right.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import CodeType

from pytest_torchguard.kinds.memory.meter import Reading
from pytest_torchguard.model import Owner, function_key

#: What is freed is taken for an earlier gain of its own size, if that is large, recent and no further off than this.
_TELLING_SIZE, _RECENT, _TOLERANCE = 1 << 20, 1000, 0.05
#: In bytes: a little more than what pytest keeps of every test, which is mostly its reports.
RUNNERS_PART = 6 << 10
#: In bytes: a small Python object, with its part of the containers that hold it.
_PYTHON_OBJECT = 150


@dataclass(eq=False, slots=True)
class Gain:
    """What one owner has added, in bytes."""

    owner: Owner
    function: str
    #: The globals and attributes that its function names.
    names: tuple[str, ...] = ()
    size: int = 0
    #: The part of `size` whose holder is known.
    explained: int = 0
    #: What the readings have shown while it ran, with nothing taken off later.
    in_use: int = 0
    in_malloc: int = 0
    objects: int = 0

    @property
    def unexplained(self) -> int:
        return max(0, self.size - self.explained)

    @property
    def most_unexplained(self) -> int:
        """If all that was freed since has been someone else's."""
        return max(0, self.size - self.explained, self.in_use - self.explained)

    @property
    def can_leak(self) -> bool:
        """What an import takes is meant to stay."""
        return self.owner.type != "collection"


Shares = collections.Counter[Gain]


def outside_python(gains: list[Gain]) -> dict[Gain, int]:
    """What is unexplained of them, less the small objects, which are not native code's doing."""
    left = sum(gain.unexplained for gain in gains)
    in_objects = max(0, sum(gain.objects for gain in gains)) * _PYTHON_OBJECT
    native = min(left, sum(gain.in_use - gain.explained for gain in gains) - in_objects)
    return {gain: gain.unexplained * native // left for gain in gains if gain.unexplained and native > 0}


class Totals:
    def __init__(self) -> None:
        self.gains: dict[Owner, Gain] = {}
        #: By function, in the order run.
        self.cases: dict[str, list[Gain]] = collections.defaultdict(list)
        self.sizes: collections.Counter[str] = collections.Counter()
        #: These two leave out wider fixtures, which get a note only if a holder is found.
        self.unexplained: collections.Counter[str] = collections.Counter()
        self.all_unexplained = 0
        #: The functions whose size has changed, and the gains that have risen, until someone empties these.
        self.changed: set[str] = set()
        self.risen: dict[Gain, None] = {}
        #: For each function that is known to leave cycles: where to add what full collections free of it.
        self.garbage: dict[str, Shares] = {}
        #: The gains that have anything to give back, the latest last.
        self._positive: dict[Gain, None] = {}

    def of(self, owner: Owner, code: CodeType | None = None) -> Gain:
        if (gain := self.gains.get(owner)) is None:
            gain = self.gains[owner] = Gain(owner, function_key(owner.name), code.co_names if code else ())
            self.cases[gain.function].append(gain)
        return gain

    def left_of(self, function: str | None) -> int:
        """What is unexplained of this function's growth, or else of all, beyond what pytest itself keeps."""
        if function is None:
            return self.all_unexplained - RUNNERS_PART * len(self.gains)
        return self.unexplained[function] - RUNNERS_PART * len(self.cases[function])

    def groups(self, threshold: int) -> list[list[Gain]]:
        """The tests of all functions that are under the threshold, and then those of each one that is over it."""
        groups = collections.defaultdict[str, list[Gain]](list, {"": []})
        for gain in self.gains.values():
            if gain.owner.type == "test":
                groups[gain.function if self.left_of(gain.function) > threshold else ""].append(gain)
        return list(groups.values())

    def is_worth_a_long_search(self, threshold: int) -> bool:
        """Not for small objects from many functions. Every library's caches have those, and Python collects them."""
        under, *over = self.groups(threshold)
        return bool(over) or sum(outside_python(under).values()) > threshold

    def charge(self, shares: Mapping[Gain, float], before: Reading, after: Reading) -> None:
        """These owners have run between the two readings. Each gets a part of the change, by its share."""
        whole, change, freed = sum(shares.values()), after.in_use - before.in_use, 0
        for gain, share in shares.items():
            part = share / whole
            size = round(change * part)
            gain.in_use += size
            gain.in_malloc += round((after.in_malloc - before.in_malloc) * part)
            gain.objects += round((after.objects - before.objects) * part)
            freed += max(0, -size - gain.size)
            self.change(gain, size=max(size, -gain.size))
        if freed and after.full_collections > before.full_collections:
            freed = self.take_garbage(freed)
        if freed:
            self.give_back(freed)

    def take_garbage(self, freed: int) -> int:
        """Take what a full collection has freed off the functions that are known to leave cycles. Returns the rest."""
        gains = (gain for function in self.garbage for gain in self.cases[function])
        for gain, size in self._take(freed, gains, unexplained_only=True).items():
            self.garbage[gain.function][gain] += size
            freed -= size
        return freed

    def give_back(self, freed: int, *, unexplained_only: bool = False) -> Shares:
        """Take it off a gain of just that size, or else off the latest ones. Returns what each has lost."""
        recent = itertools.islice(reversed(self._positive), _RECENT if freed >= _TELLING_SIZE else 0)
        sizes = ((gain, gain.unexplained if unexplained_only else gain.size) for gain in recent)
        match = [gain for gain, size in sizes if abs(size - freed) <= freed * _TOLERANCE][:1]
        return self._take(freed, itertools.chain(match, reversed(self._positive)), unexplained_only=unexplained_only)

    def _take(self, freed: int, gains: Iterable[Gain], *, unexplained_only: bool) -> Shares:
        taken = Shares()
        for gain in gains:
            if freed <= 0:
                break
            if gain.can_leak and gain not in taken:
                taken[gain] = min(freed, gain.unexplained if unexplained_only else gain.size)
                freed -= taken[gain]
        for gain, size in taken.items():
            self.change(gain, size=-size)
        return +taken

    def change(self, gain: Gain, *, size: int = 0, explained: int = 0) -> None:
        unexplained = gain.unexplained
        gain.size, gain.explained = gain.size + size, gain.explained + explained
        if size > 0 or gain.size <= 0:
            self._positive.pop(gain, None)
        if size > 0:
            self._positive[gain] = None
        if size > unexplained / 10:
            self.risen[gain] = None
        if gain.can_leak:
            self.sizes[gain.function] += size
            self.changed.add(gain.function)
        if gain.owner.type == "test":
            self.all_unexplained += gain.unexplained - unexplained
            self.unexplained[gain.function] += gain.unexplained - unexplained
