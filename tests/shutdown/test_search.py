import random

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.shutdown.search import Search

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

    assert Search(breaks).cause(TESTS, suspects | culprits if suspected else suspects) == sorted(culprits)
    assert len(replays) + CONFIRMING_THE_COMMAND <= [2, 14, 26, 39][len(culprits)]


def test_crash_that_does_not_repeat_names_nobody():
    search = Search(lambda tests: False)
    assert search.cause(TESTS) is None
    assert (search.repeated, search.cleared) == (False, TESTS)


def test_crash_that_comes_and_goes_is_rarely_put_on_an_innocent():
    chance, innocent = random.Random(0), 0
    for _ in range(500):
        cause = Search(lambda tests: "test_100" in tests and chance.random() < 0.7).cause(TESTS)
        innocent += bool(set(cause or ()) - {"test_100"})
    assert innocent < 20
