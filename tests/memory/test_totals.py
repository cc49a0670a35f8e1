from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.kinds.memory.meter import Meter, Reading
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.mappings import Mappings
from pytest_torchguard.memory.notes import to_notes
from pytest_torchguard.memory.shares import explain, lasting
from pytest_torchguard.memory.totals import Totals
from pytest_torchguard.model import Owner
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.backend import Heap, Sizes

MIB = 1 << 20


def owner(name):
    return Owner("collection" if name == "import" else "test", f"t.py::{name}")


def totals_after(*steps):
    totals = Totals()
    for name, change in steps:
        totals.charge({totals.of(owner(name)): 1}, Reading(0, 0, 0, 0, 0), Reading(change * MIB, 0, 0, 0, 0))
    return totals


def in_mib(sizes):
    return {name.removeprefix("t.py::"): size // MIB for name, size in sizes.items() if size}


@pytest.mark.parametrize(
    ("steps", "left"),
    [
        ([("a", 100), ("b", 30), ("c", -100)], {"b": 30}),
        ([("a", 100), ("b", 30), ("c", -40)], {"a": 90}),
        ([("a", 100), ("b", 100), ("b", -100)], {"a": 100}),
        ([("a", 30), ("import", 100), ("b", -30)], {}),
        ([("a", -50), ("b[0]", 10), ("b[1]", 10)], {"b": 20}),
    ],
)
def test_what_is_given_back_is_taken_off(steps, left):
    assert in_mib(totals_after(*steps).sizes) == left


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "b[0]", "b[1]"]), st.integers(-9, 9))))
def test_the_tests_together_have_all_that_was_gained_since_the_lowest_point(steps):
    expected = 0
    for _, change in steps:
        expected = max(0, expected + change)
    totals = totals_after(*steps)
    assert totals.all_unexplained == sum(gain.size for gain in totals.gains.values()) == expected * MIB


def test_a_holder_goes_to_the_function_that_grew_by_as_much():
    totals = totals_after(("a", 200), ("b[0]", 35), ("b[1]", 35), ("c", 20))
    shares = explain(totals, 72 * MIB, totals.gains.values())
    assert in_mib({gain.owner.name: size for gain, size in shares.items()}) == {"b[0]": 35, "b[1]": 35}


def test_a_holder_shows_that_what_was_freed_was_anothers():
    totals = totals_after(("garbage", 200), ("keeps", 70), ("collects", -100))
    assert in_mib(totals.sizes) == {"garbage": 170}
    explain(totals, 70 * MIB, totals.gains.values())
    assert (in_mib(totals.sizes), in_mib(totals.unexplained)) == ({"garbage": 100, "keeps": 70}, {"garbage": 100})


@pytest.mark.parametrize(("growing", "size", "lasts"), [(20, 5, False), (50, 5, True), (1, 100, True)])
def test_a_warm_up_stops_before_half_of_the_cases(growing, size, lasts):
    totals = totals_after(*((f"a[{n}]", size * (n < growing)) for n in range(100)))
    assert bool(lasting(totals, {gain: gain.size for gain in totals.gains.values()}, 64 * MIB)) == lasts


@pytest.mark.parametrize(
    ("steps", "change"),
    [
        pytest.param([(200, 0, 250)], 100, id="malloc"),
        pytest.param([(200, 0, 150)], 100, id="not written to"),
        pytest.param([(200, 0, 150), (200, 0, 250)], 100, id="written to later"),
        pytest.param([(200, 0, 150), (100, 0, 150)], 0, id="freed unwritten"),
        pytest.param([(100, 300, 450)], 0, id="free"),
        pytest.param([(100, 0, 250)], 100, id="another allocator"),
        pytest.param([(100, 0, 250), (100, 0, 150)], 0, id="freed there"),
    ],
)
def test_memory_in_use(steps, change):
    now = [100, 0, 150]
    system = SimpleNamespace(heap=lambda: Heap(*now[:2]), sizes=lambda: Sizes(now[2]))
    meter = Meter(SimpleNamespace(system=system))
    first = last = meter.read()
    for step in steps:
        now[:] = step
        last = meter.read()
    assert last.in_use - first.in_use == change


def test_mapped_files_are_their_owners_until_they_go():
    lines = set()
    mappings = Mappings(SimpleNamespace(sizes=lambda: Sizes(0, 0), heap=Heap, mappings=lambda: set(lines)))
    data = b"1000-2000 rw-s 00000000 00:1a 7      /tmp/my data"
    library = {b"3000-4000 r--p 00000000 00:1a 8   /lib.so", b"4000-5000 r-xp 00001000 00:1a 8   /lib.so"}
    lines |= {data, *library, b"6000-7000 rw-p 00000000 00:00 0 "}
    mappings.update(1, owner("maps"))
    lines ^= {data, data + b" (deleted)"}
    mappings.update(2, owner("unlinks"))
    assert list(mappings.owned.values()) == [(0x1000, 0x2000, "/tmp/my data (deleted)", owner("maps"))]
    assert [bool(mappings.finder()(address)) for address in (0xFFF, 0x1000, 0x1FFF, 0x2000)] == [0, 1, 1, 0]
    lines.clear()
    mappings.update(3, None)
    assert mappings.owned == {}


def held(key, function, *sizes):
    shares = {owner(f"{function}[{n}]"): size * MIB for n, size in enumerate(sizes)}
    return Cause("held", key, f"t.py::{function}", shares, ("tensor",), key)


@pytest.mark.parametrize(
    ("causes", "notes"),
    [
        ([held("A", "a", 30, 30)], []),
        ([held("A", "a", 40, 40)], [("t.py::a", "80 MiB is still in host memory (2 tests, 40 MiB each)")]),
        (
            [held("A", "a", 40), held("A", "b", 40)],
            [("session", "80 MiB is still in host memory (2 tests, 40 MiB each)")],
        ),
        (
            [held("A", "a", 40), held("B", "b", 40)],
            [("session", "80 MiB is still in host memory (2 tests, 40 MiB each)")],
        ),
        ([held("A", "a", 99), held("A", "b", 40)], [("t.py::a[0]", "99 MiB is still in host memory")]),
        (
            [held("A", "a", 40, 40), held("A", "b", 1)],
            [("t.py::a", "81 MiB is still in host memory (2 tests, 40.5 MiB each)")],
        ),
    ],
)
def test_one_note_for_each_cause(causes, notes, tmp_path):
    assert [(note.owner.name, note.summary) for note in to_notes(causes, Settings(tmp_path))] == notes


def test_of_two_that_grew_alike_the_one_that_names_the_holder_has_filled_it():
    totals = totals_after(("a", 40), ("b", 41))
    totals.of(owner("b")).names = ("KEPT",)
    assert [gain.owner for gain in explain(totals, 40 * MIB, totals.gains.values(), variable="KEPT")] == [owner("b")]
