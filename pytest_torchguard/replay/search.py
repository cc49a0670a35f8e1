"""Finding the fewest tests that break something, also when it does not break every time.

A replay that breaks is proof: the cause is among its tests. A clean one may have been lucky. So the search
only ever narrows down to tests that have broken it, and repeats the clean replays on which a name depends.
"""

import math
from collections.abc import Callable, Collection, Hashable
from typing import Generic, TypeVar

from pytest_torchguard.model import counted

#: A test, or anything else that a replay can have or lack.
T = TypeVar("T", bound=Hashable)

MOST_CULPRITS = 8
_TRIES_WITH_ALL_TESTS = 5
#: A test is named once luck would explain the clean replays without it less often than this.
_RISK = 0.0001
_MOST_CLEAN_REPLAYS = 30
#: The clean replays without each of several culprits, if it has broken every time so far.
_CLEAN_REPLAYS_FOR_SEVERAL = 6
#: What a search may spend on one culprit among 256 tests, if it has broken every time.
_REPLAYS_FOR_ONE = 13


class Search(Generic[T]):
    """`replay(tests)` runs those tests, in order, and says whether the thing in question went wrong."""

    def __init__(self, replay: Callable[[list[T]], bool]) -> None:
        self._replay = replay
        #: The tests of each replay that went wrong, and of each that did not.
        self.broken: list[list[T]] = []
        self.clean: list[list[T]] = []

    @property
    def flaky(self) -> bool:
        """Whether tests that have broken it have also run clean."""
        return any(set(broken) <= set(clean) for broken in self.broken for clean in self.clean)

    def tally(self, culprits: list[T]) -> tuple[int, int]:
        """Of the replays that ran all these tests, how many went wrong, and how many there were."""
        broken, clean = (sum(set(culprits) <= set(each) for each in kind) for kind in (self.broken, self.clean))
        return broken, broken + clean

    def breaks(self, tests: list[T], times: int = 1) -> bool:
        for _ in range(times):
            if self._replay(tests):
                self.broken.append(tests)
                return True
            self.clean.append(tests)
        return False

    def cause(self, tests: list[T], suspects: Collection[T] = ()) -> list[T] | None:
        """The tests that break it together, none of them needless. None if no such tests were found."""
        if self.breaks([]):
            return []
        likely = [test for test in tests if test in suspects]
        if 0 < len(likely) < len(tests) and self.breaks(likely):
            tests = likely
        elif not self.breaks(tests, _TRIES_WITH_ALL_TESTS):
            return None
        culprits = self.culprits(tests)
        return culprits and self._without_needless(culprits)

    def one_culprit(self, tests: list[T]) -> list[T] | None:
        """Of tests that have broken it, the latest that does so alone. Each test runs about once."""
        while len(tests) > 1:
            first, second = tests[: len(tests) // 2], tests[len(tests) // 2 :]
            tests = second if self.breaks(second) else first
        return tests if tests in self.broken or self.breaks(tests) else None

    def culprits(self, tests: list[T]) -> list[T] | None:
        """Of tests that have broken it, a few that do so together. A lucky replay may have added a needless one."""
        culprits: list[T] = []
        # In each round, `tests` and `culprits` together have broken it.
        while tests and culprits not in self.broken:
            if len(culprits) == MOST_CULPRITS:
                return None
            *tests, last = self._shortest_start(tests, culprits)
            culprits = [last, *culprits]
            if tests:
                self.breaks(culprits, 3 if self.flaky else 1)
        return culprits

    def _shortest_start(self, tests: list[T], culprits: list[T]) -> list[T]:
        """The shortest start of `tests` that breaks it along with the culprits. Its last test is one more."""
        clean, broken, times = 0, len(tests), 3 if self.flaky else 1
        while broken - clean > 1:
            middle = (clean + broken) // 2
            if self.breaks(tests[:middle] + culprits, times):
                broken = middle
            else:
                clean = middle
        return tests[:broken]

    def _without_needless(self, culprits: list[T]) -> list[T]:
        """A lucky replay makes the bisection add an innocent test. Leave out each in turn, again and again."""
        clean_without = dict.fromkeys(culprits, 0)
        while clean_without:
            test = min(clean_without, key=clean_without.__getitem__)
            culprits = list(clean_without)
            if clean_without[test] and clean_without[test] >= self._clean_replays_needed(culprits):
                break
            if self.breaks([other for other in culprits if other != test]):
                del clean_without[test]
            else:
                clean_without[test] += 1
        return list(clean_without)

    def _clean_replays_needed(self, culprits: list[T]) -> int:
        broken, replays = self.tally(culprits)
        if broken < replays:
            rate = broken / (replays + 2)  # on the low side, because the search dwells on replays that broke
            return min(math.ceil(math.log(_RISK) / math.log(1 - rate)), _MOST_CLEAN_REPLAYS)
        if len(culprits) > 1:
            return _CLEAN_REPLAYS_FOR_SEVERAL
        # This test has broken it alone, so the only other cause would be collection.
        return 2 if len(self.broken) + len(self.clean) < _REPLAYS_FOR_ONE else 1


def some_of(names: list[str], noun: str = "test") -> str:
    return f"{counted(len(names), noun)} from {names[0]} to {names[-1]}" if len(names) > 2 else " and ".join(names)
