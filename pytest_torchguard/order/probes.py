"""Guessing the cause in few replays, by running the victim after each block of tests within one.

The latest block comes first, because what an earlier test did may have been undone by the time of the victim.
This proves nothing: the order is not the run's, and a victim can be changed by its own earlier runs.
"""

import itertools
import math
from collections.abc import Iterator

from pytest_torchguard.model import Owner, counted
from pytest_torchguard.order.trials import Plan, RunTrial
from pytest_torchguard.order.victims import Victim

#: Two replays then find one test among 1,600.
_MOST_BLOCKS = 40
#: With fewer blocks than this, to halve the tests is as quick.
FEWEST_BLOCKS = 4
_MOST_TESTS_TOGETHER = 3
#: What pytest itself takes for a test.
_LEAST_SECONDS = 0.002


def affordable_runs(victim: Victim, seconds: float) -> int:
    """How often something of this length may run in one replay. On average half of that does, which costs one start."""
    start = victim.history.imported.seconds + 1  # the second is for Python's own start and exit
    return int(2 * start / max(seconds, _LEAST_SECONDS))


def repeats(runs: int) -> int:
    """How often a victim runs before the first block, so that one that fails by chance shows that."""
    return max(1, min(runs // 2, 2 * math.isqrt(runs)))


class Probes:
    def __init__(self, run: RunTrial, victim: Victim, runs: int) -> None:
        self._run = run
        self._victim = victim
        self._runs = runs
        #: How often the victim has ended otherwise than in the run, in a process where it then ended so.
        self.controls = 0
        #: The fewest parts after which it has ended as in the run.
        self.fewest: list[Owner] = []

    def guesses(self) -> Iterator[list[Owner]]:
        """One test, and if the caller asks again, that test with one more."""
        found: list[Owner] = []
        while len(found) < _MOST_TESTS_TOGETHER and (test := self._one_more(found)):
            found = self._victim.in_order([*found, test])
            yield found

    def _one_more(self, given: list[Owner]) -> Owner | None:
        earlier = self._victim.earlier
        imports = [part for part in earlier if part.type == "collection"]
        tests = [part for part in earlier if part.type == "test" and part not in given]
        #: All else that was there when the victim ended so after `tests`.
        others: list[Owner] = []
        while tests:
            blocks = self._blocks_of(tests)
            hit = self._first_hit(self._victim.in_order(given + imports), blocks)
            if hit is None and not others:
                break
            if hit is None:
                given, others = given + others, []
            elif len(blocks[hit]) == 1:
                return blocks[hit][0]
            else:
                tests, others, imports = blocks[hit], [*imports, *itertools.chain(*blocks[:hit])], []
        return None

    def _blocks_of(self, tests: list[Owner]) -> list[list[Owner]]:
        """If there is time, each test is a block, which spares a replay. Not if that would repeat a wider fixture."""
        size, blocks = math.ceil(len(tests) / min(self._runs, _MOST_BLOCKS)), []
        together = ("",) if len(tests) > self._runs else self._victim.history.with_wider_fixtures
        for stay_together, group in itertools.groupby(reversed(tests), lambda test: test.name.startswith(together)):
            latest_first, step = list(group), size if stay_together else 1
            blocks += [latest_first[start : start + step][::-1] for start in range(0, len(latest_first), step)]
        return blocks

    def _first_hit(self, given: list[Owner], blocks: list[list[Owner]]) -> int | None:
        """The first block after which the victim ends as in the run. None also if it needs no block for that."""
        victim, first_runs = self._victim, repeats(self._runs)
        sequence = [*(part.name for part in given if part.type == "test"), *[victim.nodeid] * first_runs]
        for block in blocks:
            sequence += [*(part.name for part in block), victim.nodeid]
        tests = list(itertools.chain(*blocks))
        what = f"again and again among {counted(len(tests), 'test')}"
        trial = self._run(Plan(what, [victim], victim.in_order(given + tests), sequence))
        if not trial.shows(victim):
            return None
        runs_before = trial.endings[victim].index(victim.ending)
        if runs_before < first_runs:
            self.fewest = self.fewest or ([] if runs_before else given)
            return None
        hit = runs_before - first_runs
        self.controls += runs_before
        self.fewest = victim.in_order([*given, *itertools.chain(*blocks[: hit + 1])])
        return hit
