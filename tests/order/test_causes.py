"""The search, on simulated suites. A test is a function of its process's state, and returns how it has ended."""

import collections
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.model import Owner, file_of
from pytest_torchguard.order.causes import CauseSearch, NoCause, others_with
from pytest_torchguard.order.endings import PASSES
from pytest_torchguard.order.trials import Trial
from pytest_torchguard.order.victims import History, Imported, Victim
from pytest_torchguard.replay.replayer import CannotReplay

FAILS = "call: AssertionError"
VICTIM = "victim.py::test"


def name(number):
    return f"file_{number // 50}.py::test_{number}"


def sets(key, value=1):
    return lambda state: state.update({key: value})


def fails_with(*keys):
    return lambda state: FAILS if all(state.get(key) for key in keys) else PASSES


class Simulated:
    def __init__(self, size, behaviour, seconds=0.001, most_replays=10_000):
        """`behaviour` has the function of each victim, and of each test or file that does anything."""
        victims = [test for test in behaviour if file_of(test) == "victim.py"]
        tests = [*map(name, range(size)), *victims]
        files = list(dict.fromkeys(map(file_of, [*tests, *behaviour])))
        self.history = History(Imported(files, seconds=2), dict.fromkeys(tests, seconds))
        self.behaviour, self.seconds, self.most_replays, self.replays = behaviour, seconds, most_replays, 0

    def run(self, plan):
        if self.replays == self.most_replays:
            raise CannotReplay("the budget has run out")
        self.replays += 1
        victims = {victim.nodeid: victim for victim in plan.victims}
        needed = {file_of(each) for each in (*(part.name for part in plan.parts), *victims)}
        steps = [file for file in self.history.imported.files if file in needed]
        steps += plan.sequence or [*(part.name for part in plan.parts if part.type == "test"), *victims]
        state, endings = {}, {victim: [] for victim in plan.victims}
        for step in steps:
            how = self.behaviour.get(step, len)(state)
            if step in victims:
                endings[victims[step]].append(how)
                if len(victims) == 1 and how == victims[step].ending:
                    break
        return Trial(endings, self.seconds)

    def victim(self, nodeid=VICTIM, ending=FAILS):
        return Victim(nodeid, ending, self.history)

    def cause(self, ending=FAILS):
        return [part.name for part in CauseSearch(self.run, self.victim(ending=ending)).cause().parts]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.integers(0, 999), st.sampled_from([(0.001, 4), (0.1, 5)]))
def test_replays_for_one_polluter_among_a_thousand(number, seconds_and_replays):
    seconds, replays = seconds_and_replays
    suite = Simulated(1000, {name(number): sets("a"), VICTIM: fails_with("a")}, seconds)
    assert (suite.cause(), suite.replays) == ([name(number)], replays)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.sets(st.integers(0, 299), min_size=1, max_size=4), st.sampled_from([0.001, 10]))
def test_tests_that_are_needed_together_are_all_named(numbers, seconds):
    polluters = {name(number): sets(number) for number in sorted(numbers)}
    assert Simulated(300, {**polluters, VICTIM: fails_with(*numbers)}, seconds).cause() == list(polluters)


def pollutes_itself(state):
    state["runs"] = state.get("runs", 0) + 1
    return FAILS if state.get("a") or state["runs"] > 1 else PASSES


def caches_what_it_first_sees(state):
    return state.setdefault("cached", fails_with("a")(state))


@pytest.mark.parametrize("victim", [pollutes_itself, caches_what_it_first_sees])
def test_victim_that_its_own_runs_change(victim):
    assert Simulated(200, {name(70): sets("a"), VICTIM: victim}).cause() == [name(70)]


@pytest.mark.parametrize("seconds", [0.001, 10], ids=["quick victim", "slow victim"])
class TestWhoIsNamed:
    def test_not_a_polluter_that_was_cleaned_up_after(self, seconds):
        behaviour = {name(10): sets("a"), name(11): sets("a", 0), name(150): sets("a"), VICTIM: fails_with("a")}
        assert Simulated(200, behaviour, seconds).cause() == [name(150)]

    def test_not_one_that_causes_another_failure(self, seconds):
        def victim(state):
            return FAILS if state.get("a") else "call: KeyError" if state.get("b") else PASSES

        assert Simulated(200, {name(10): sets("a"), name(150): sets("b"), VICTIM: victim}, seconds).cause() == [
            name(10)
        ]

    @pytest.mark.parametrize("file", ["file_2.py", "no_tests.py"])
    def test_an_import_and_not_its_tests(self, seconds, file):
        assert Simulated(200, {file: sets("a"), VICTIM: fails_with("a")}, seconds).cause() == [file]

    def test_an_import_with_a_test(self, seconds):
        behaviour = {"file_3.py": sets("a"), name(7): sets("b"), VICTIM: fails_with("a", "b")}
        assert Simulated(200, behaviour, seconds).cause() == ["file_3.py", name(7)]

    def test_the_test_that_a_passing_one_needs(self, seconds):
        behaviour = {name(99): sets("a"), VICTIM: lambda state: PASSES if state.get("a") else FAILS}
        assert Simulated(200, behaviour, seconds).cause(PASSES) == [name(99)]

    @pytest.mark.parametrize("period", [2, 3, 4, 5, 7])
    def test_nobody_for_a_test_that_fails_on_every_nth_run(self, seconds, period):
        for start in range(period):
            runs = itertools.count(start)
            with pytest.raises(NoCause):
                Simulated(200, {VICTIM: lambda _, runs=runs: PASSES if next(runs) % period else FAILS}, seconds).cause()


def test_twenty_victims_cost_three_replays_more_than_one():
    victims = {f"victim.py::test_{number}": fails_with("a") for number in range(20)}
    unrelated = {"victim.py::test_broken": lambda state: FAILS, "victim.py::test_other": fails_with("b")}
    suite = Simulated(1000, {name(5): sets("a"), name(6): sets("b"), **victims, **unrelated})
    first, *others = map(suite.victim, {**victims, **unrelated})
    causes = others_with(CauseSearch(suite.run, first).cause(), others, suite.run)
    assert ([cause.victim.nodeid for cause in causes], suite.replays) == (list(victims)[1:], 7)


def test_victim_of_another_victim_does_not_get_its_polluter():
    def first(state):
        state["b"] = state.get("a")
        return fails_with("a")(state)

    tests = {VICTIM: fails_with("a"), "victim.py::test_first": first, "victim.py::test_second": fails_with("b")}
    suite = Simulated(100, {name(5): sets("a"), **tests})
    victim, *others = map(suite.victim, tests)
    causes = others_with(CauseSearch(suite.run, victim).cause(), others, suite.run)
    assert [(cause.victim, cause.parts) for cause in causes] == [(others[0], [Owner("test", name(5))])]


@pytest.mark.parametrize(
    ("victim", "most_replays", "reason"),
    [
        (lambda state: FAILS, 9, "fails alone too. A file that an earlier test left would look the same."),
        (lambda state: PASSES, 9, "did not fail that way again"),
        (fails_with("a"), 1, f"run out. The fewest so far: 1000 tests from {name(0)} to {name(999)}."),
        (fails_with("a"), 2, f"run out. The fewest so far: 100 tests from {name(900)} to {name(999)}."),
        (fails_with("a"), 3, f"run out. The fewest so far: {name(900)}."),
    ],
)
def test_why_nobody_is_named(victim, most_replays, reason):
    with pytest.raises(NoCause) as raised:
        Simulated(1000, {name(900): sets("a"), VICTIM: victim}, most_replays=most_replays).cause()
    assert reason in str(raised.value)


def outcomes(victim, seconds):
    found = collections.Counter()
    for _ in range(500):
        try:
            cause = Simulated(100, {name(30): sets("a"), VICTIM: victim}, seconds).cause()
            found["the polluter" if cause == [name(30)] else "an innocent test"] += 1
        except NoCause:
            found["nobody"] += 1
    print(dict(found))
    return found


@pytest.mark.parametrize("seconds", [0.001, 10], ids=["quick", "slow"])
class TestChance:
    """With -s, these print the figures that benchmarks/README.md gives."""

    @pytest.mark.parametrize("rate", [0.05, 0.2, 0.5])
    @pytest.mark.parametrize("each", ["run", "process"])
    def test_victim_that_fails_by_chance_alone(self, seconds, rate, each):
        chance = random.Random(0)

        def victim(state):
            draw = chance.random() if each == "run" else state.setdefault("draw", chance.random())
            return FAILS if draw < rate else PASSES

        assert outcomes(victim, seconds)["nobody"] >= 498

    def test_polluter_that_strikes_7_times_in_10(self, seconds):
        chance = random.Random(0)
        found = outcomes(lambda state: FAILS if state.get("a") and chance.random() < 0.7 else PASSES, seconds)
        assert (found["the polluter"] >= 250, found["an innocent test"] <= 2) == (True, True)
