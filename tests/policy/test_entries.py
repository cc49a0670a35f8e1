"""Which findings an entry matches, without a pytest run."""

from dataclasses import replace

import pytest

from pytest_torchguard.model import CacheSlot, Finding, Frame, Owner
from pytest_torchguard.policy.baseline import Baseline, parse_baseline
from pytest_torchguard.policy.entries import cache_entries, owner_entry

TEST = Owner("test", "tests/test_a.py::test_a")
CALLER = Frame("tests/test_a.py", 1, "test_a")
LAYOUTS = ["src/shards/io.py", "shards/io.py", "site-packages/shards/io.py", "/elsewhere/shards/io.py"]


def made_in(file, function="start", owner=TEST):
    stack = Frame("stdlib/tempfile.py", 1, "mkstemp"), Frame(file, 2, function), CALLER
    origin = CALLER if file.startswith(("site-packages/", "/")) else stack[1]
    return Finding("fd", "fail", owner, "", "file", origin, stack)


def cached_in(file, owner):
    return replace(made_in(file, owner=owner), cache_slots=(CacheSlot(Frame(file, 2, "start"), "start()"),))


def baseline_of(*entries):
    baseline = Baseline()
    baseline.update(entries, ())
    return baseline


@pytest.mark.parametrize(
    ("recorded", "gated"), [(a, b) for a in LAYOUTS for b in LAYOUTS if a == b or {a, b} != {*LAYOUTS[:2]}]
)
def test_entry_matches_wherever_the_package_is(recorded, gated):
    assert baseline_of(owner_entry(made_in(recorded))).accepts(made_in(gated))
    assert baseline_of(*cache_entries(cached_in(recorded, TEST))).accepts(cached_in(gated, Owner("test", "b")))


@pytest.mark.parametrize("recorded", LAYOUTS)
def test_entry_does_not_match_another_helper_or_test(recorded):
    baseline = baseline_of(owner_entry(made_in(recorded)))
    assert not baseline.accepts(made_in("tests/helpers.py"))
    assert not baseline.accepts(made_in(recorded, owner=Owner("test", "other/test_a.py::test_a")))


def test_fixture_of_the_package_is_one_owner_wherever_it_is():
    source, installed = (made_in(file, owner=Owner("fixture", f"{file}::server")) for file in LAYOUTS[::2])
    assert baseline_of(owner_entry(source)).accepts(installed)
    assert baseline_of(owner_entry(installed)).accepts(source)


@pytest.mark.parametrize("file", ["tests/helpers.py", "site-packages/shards/io.py"])
def test_format_1_entry_for_anyone_needs_no_cache(file):
    baseline = parse_baseline(f"torchguard baseline, format 1\n* | fd | {file} | start", "known.txt")
    assert baseline.accepts(made_in(file))
    assert not baseline.accepts(made_in(file, "other"))


def test_comprehension_is_named_as_its_function():
    inner = CALLER._replace(function="<listcomp>")
    assert owner_entry(Finding("fd", "fail", TEST, "", "file", inner, (inner, CALLER))).function == "test_a"


def test_entry_for_device_memory_matches_where_the_allocator_records_no_stacks():
    without_stack = Finding("cuda", "fail", TEST, "", "device_memory")
    baseline = baseline_of(owner_entry(replace(without_stack, origin=CALLER, stack=(CALLER,))))
    assert baseline.accepts(without_stack)
    assert not baseline.accepts(replace(without_stack, owner=Owner("test", "tests/test_a.py::test_b")))
    assert not baseline.accepts(replace(without_stack, subject="stream"))
