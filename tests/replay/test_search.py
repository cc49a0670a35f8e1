import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.replay.search import Search

TESTS = [f"test_{number:03}" for number in range(256)]
CONFIRMING_THE_COMMAND = 1


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sets(st.sampled_from(TESTS), max_size=3), st.sets(st.sampled_from(TESTS), max_size=9), st.booleans())
def test_finds_exactly_the_culprits_in_few_replays(culprits, suspects, suspected):
    replays = []

    def breaks(tests):
        assert tests == sorted(tests)
        replays.append(tests)
        return culprits <= set(tests)

    search = Search(breaks)
    assert search.cause(TESTS, suspects | culprits if suspected else suspects) == sorted(culprits)
    assert len(replays) + CONFIRMING_THE_COMMAND <= [2, 14, 34, 49][len(culprits)]
    assert not search.flaky


def test_crash_that_does_not_repeat_names_nobody():
    search = Search(lambda tests: False)
    assert search.cause(TESTS) is None
    assert search.broken == []


def test_crash_that_needs_too_many_tests_names_nobody():
    search = Search(lambda tests: len(tests) > 20)
    assert search.cause(TESTS) is None
    assert min(map(len, search.broken)) == 21


def simulate(size, seed):
    """Of 500 searches for a crash that comes 7 times in 10: how many were right, how many named an innocent test."""
    chance, right, innocent = random.Random(seed), 0, 0
    for _ in range(500):
        culprits = set(chance.sample(TESTS, size))
        cause = Search(lambda tests, needed=culprits: needed <= set(tests) and chance.random() < 0.7).cause(TESTS)
        right += cause is not None and set(cause) == culprits
        innocent += bool(set(cause or ()) - culprits)
    return right, innocent


@pytest.mark.parametrize(("size", "most_innocent"), [(1, 2), (2, 2), (0, 12)], ids=["one", "pair", "an import"])
def test_crash_that_comes_7_times_in_10(size, most_innocent):
    """With -s, this prints the figures that benchmarks/README.md gives."""
    right, innocent = simulate(size, seed=0)
    print(f"{right} right, {innocent} with an innocent test")
    assert right >= 450
    assert innocent <= most_innocent
