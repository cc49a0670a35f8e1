"""How much more memory is in use for each owner, less what has been given back since. It needs no search."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pytest_torchguard.kinds.memory.meter import Reading
from pytest_torchguard.model import Owner, function_key

#: What is freed is taken for an earlier gain of its own size, if that is large, recent and no further off than this.
_TELLING_SIZE, _RECENT, _TOLERANCE = 1 << 20, 1000, 0.05


@dataclass(eq=False, slots=True)
class Gain:
    """What one owner has added, in bytes."""

    owner: Owner
    function: str
    #: Which of its function's cases it is, from 0.
    case: int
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
    def can_leak(self) -> bool:
        """What an import takes is meant to stay."""
        return self.owner.type != "collection"


class Totals:
    def __init__(self) -> None:
        self.gains: dict[Owner, Gain] = {}
        #: These are by test function, and leave out fixtures and imports.
        self.cases: collections.Counter[str] = collections.Counter()
        self.sizes: collections.Counter[str] = collections.Counter()
        self.unexplained: collections.Counter[str] = collections.Counter()
        #: The sums of the last two.
        self.size = self.all_unexplained = 0
        #: The functions whose size has changed, until someone empties this.
        self.changed: set[str] = set()
        #: The gains that have risen since the last search, in order.
        self.recent: dict[Gain, None] = {}
        #: Those that have anything to give back, the latest last.
        self._positive: dict[Gain, None] = {}

    def of(self, owner: Owner) -> Gain:
        if (gain := self.gains.get(owner)) is None:
            function = function_key(owner.name)
            gain = self.gains[owner] = Gain(owner, function, self.cases[function])
            self.cases[function] += owner.type == "test"
        return gain

    def charge(self, shares: dict[Gain, float], before: Reading, after: Reading) -> None:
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
        if freed:
            self.give_back(freed)

    def give_back(self, freed: int, *, was_garbage: bool = False) -> dict[Gain, int]:
        """Take it off a gain of just that size, or else off the latest ones. Returns what each has lost."""

        def most(gain: Gain) -> int:
            return gain.unexplained if was_garbage else gain.size

        recent = itertools.islice(reversed(self._positive), _RECENT if freed >= _TELLING_SIZE else 0)
        match = next((gain for gain in recent if abs(most(gain) - freed) <= freed * _TOLERANCE), None)
        taken: dict[Gain, int] = {}
        for gain in itertools.chain([match] if match else (), reversed(self._positive)):
            if freed <= 0:
                break
            if gain not in taken and gain.can_leak:
                taken[gain] = min(freed, most(gain))
                freed -= taken[gain]
        for gain, size in taken.items():
            self.change(gain, size=-size)
        return {gain: size for gain, size in taken.items() if size}

    def change(self, gain: Gain, *, size: int = 0, explained: int = 0) -> None:
        unexplained = gain.unexplained
        gain.size, gain.explained = gain.size + size, gain.explained + explained
        if size > 0 or gain.size <= 0:
            self._positive.pop(gain, None)
        if size > 0:
            self._positive[gain] = self.recent[gain] = None
        if gain.owner.type == "test":
            self.size += size
            self.sizes[gain.function] += size
            self.all_unexplained += gain.unexplained - unexplained
            self.unexplained[gain.function] += gain.unexplained - unexplained
            self.changed.add(gain.function)

    def explain(self, size: int, gains: Iterable[Gain], likely: Iterable[Gain] = ()) -> dict[Gain, int]:
        """Share out what one holder has gained, among those of these gains that have no other holder.

        The functions that have filled it before come first, and then those whose growth is nearest to its own.
        """
        by_function = collections.defaultdict(list)
        for gain in gains:
            if gain.unexplained:
                by_function[gain.function].append(gain)
        before = {gain.function for gain in likely}
        distance = {name: abs(size - sum(each.unexplained for each in same)) for name, same in by_function.items()}
        shares = {}
        for function in sorted(by_function, key=lambda name: (name not in before, distance[name])):
            for gain in sorted(by_function[function], key=lambda gain: -gain.unexplained):
                if size > 0:
                    shares[gain] = min(size, gain.unexplained)
                    size -= shares[gain]
                    self.change(gain, explained=shares[gain])
        return shares

    def without_warm_ups(self, shares: Mapping[Gain, int], threshold: int) -> dict[Gain, int]:
        """A function has only warmed up if each case kept little, and they stopped before half of them had run."""
        whole, late = collections.Counter[str](), collections.Counter[str]()
        for gain, size in shares.items():
            whole[gain.function] += size
            if size > threshold or gain.case + 1 >= self.cases[gain.function] / 2:
                late[gain.function] += size
        return {gain: size for gain, size in shares.items() if late[gain.function] >= whole[gain.function] / 50}
