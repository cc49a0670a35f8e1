"""Finding a shard that one leg of a matrix lacks. Other legs have run its tests, but that leg may be the one to leak.

No report names its leg. But a leg runs each shard once, so all shards should have run equally often.
"""

import collections
import statistics
from collections.abc import Iterator, Sequence

from pytest_torchguard.model import Coverage


def short_of_a_leg(parts: Sequence[Coverage]) -> Iterator[str]:
    """The tests of such shards."""
    split_alike: dict[object, list[Coverage]] = collections.defaultdict(list)
    for part in parts:
        if part.shard:
            split_alike[part.selection, part.shard[1]].append(part)
        elif "not run" in part.tests.values() and _ran(part):
            split_alike[part.selection, frozenset(part.tests)].append(part)
    for shards in split_alike.values():
        times = collections.Counter(test for shard in shards for test in _ran(shard))
        yield from _by_numbers(shards, times) if shards[0].shard else _by_tests(shards, times)


def _ran(shard: Coverage) -> list[str]:
    return [test for test, result in shard.tests.items() if result != "not run"]


def _by_numbers(shards: Sequence[Coverage], times: collections.Counter[str]) -> Iterator[str]:
    numbers = collections.Counter(part.shard for part in shards if part.shard)
    (_, total), legs = numbers.most_common(1)[0]
    if len(shards) < total * legs:
        yield from (test for shard in shards for test in shard.tests if times[test] < legs)


def _by_tests(shards: Sequence[Coverage], times: collections.Counter[str]) -> Iterator[str]:
    """Without numbers, a missing shard must be told from the tests that a conftest deselects on some legs."""
    # The median, because a leg may leave out a few of a shard's tests.
    legs = [statistics.median_low(times[test] for test in _ran(shard)) for shard in shards]
    # Not the highest, which may be that of a leg that repeats a few tests, such as those for a GPU.
    usual = min(sorted(legs)[-2:])
    short = (shard for shard, its_legs in zip(shards, legs, strict=True) if its_legs < usual)
    yield from (test for shard in short for test in _ran(shard) if times[test] < usual)
