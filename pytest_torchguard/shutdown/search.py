"""Finding the fewest tests that break an exit."""

from collections.abc import Callable, Collection

_MOST_CULPRITS = 4


class Search:
    """`breaks(tests)` replays those tests, in order, and says whether the exit went wrong."""

    def __init__(self, breaks: Callable[[list[str]], bool]) -> None:
        self._breaks = breaks
        #: Whether any replay went wrong.
        self.repeated = False
        #: The most tests that have exited cleanly together. None until any replay has.
        self.cleared: list[str] | None = None

    def _try(self, tests: list[str]) -> bool:
        if self._breaks(tests):
            self.repeated = True
            return True
        self.cleared = max(self.cleared or [], tests, key=len)
        return False

    def cause(self, tests: list[str], suspects: Collection[str] = ()) -> list[str] | None:
        """The tests that break it together, none of them needless. None if the replays do not agree."""
        if self._try([]):
            return []
        likely = [test for test in tests if test in suspects]
        if 0 < len(likely) < len(tests) and self._try(likely):
            tests = likely
        elif not (tests and (self._try(tests) or self._try(tests))):  # a race may not show the first time
            return None
        culprits: list[str] = []
        while tests and len(culprits) < _MOST_CULPRITS:
            *tests, last = self._shortest_start(tests, culprits)
            culprits.insert(0, last)
            if self._try(culprits):
                # A crash that comes and goes misleads the bisection into adding innocents. Do not guess.
                without_one = [[test for test in culprits if test != each] for each in culprits]
                doubts = without_one * (2 if len(culprits) > 1 else 1)
                return None if any(map(self._try, doubts)) else culprits
        return None

    def _shortest_start(self, tests: list[str], culprits: list[str]) -> list[str]:
        """The shortest start of `tests` that breaks it along with the culprits. Its last test is one more."""
        clean, broken = 0, len(tests)
        while broken - clean > 1:
            middle = (clean + broken) // 2
            if self._try(tests[:middle] + culprits):
                broken = middle
            else:
                clean = middle
        return tests[:broken]
