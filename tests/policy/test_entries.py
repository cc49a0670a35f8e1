"""Which findings an entry matches, without a pytest run."""

from dataclasses import replace

import pytest

from pytest_torchguard.model import CacheSlot, Count, Finding, Frame, Owner
from pytest_torchguard.policy.acceptance import refused
from pytest_torchguard.policy.baseline import Baseline, parse_baseline
from pytest_torchguard.policy.entries import items_of

TEST = Owner("test", "tests/test_a.py::test_a")
CALLER = Frame("tests/test_a.py", 1, "test_a")
LAYOUTS = ["src/shards/io.py", "shards/io.py", "site-packages/shards/io.py", "/elsewhere/shards/io.py"]


def made_in(file, function="start", owner=TEST):
    stack = Frame("stdlib/tempfile.py", 1, "mkstemp"), Frame(file, 2, function), CALLER
    origin = CALLER if file.startswith(("site-packages/", "/")) else stack[1]
    return Finding("fd", "fail", owner, "", "file", origin, stack)


def cached_in(file, owner):
    slot = CacheSlot(Frame(file, 2, "start"), "start()", ("start", "start()"), "cache")
    return replace(made_in(file, owner=owner), counts=(Count(slot=slot),))


def entry_for(finding):
    return items_of([finding])[0].entry()


def accepts(baseline, finding):
    return not refused([finding], baseline)


def baseline_of(*entries):
    baseline = Baseline()
    baseline.update(entries, ())
    return baseline


@pytest.mark.parametrize(
    ("recorded", "gated"), [(a, b) for a in LAYOUTS for b in LAYOUTS if a == b or {a, b} != {*LAYOUTS[:2]}]
)
def test_entry_matches_wherever_the_package_is(recorded, gated):
    assert accepts(baseline_of(entry_for(made_in(recorded))), made_in(gated))
    assert accepts(baseline_of(entry_for(cached_in(recorded, TEST))), cached_in(gated, Owner("test", "b")))


@pytest.mark.parametrize("recorded", LAYOUTS)
def test_entry_does_not_match_another_helper_or_test(recorded):
    baseline = baseline_of(entry_for(made_in(recorded)))
    assert not accepts(baseline, made_in("tests/helpers.py"))
    assert not accepts(baseline, made_in(recorded, owner=Owner("test", "other/test_a.py::test_a")))


def test_fixture_of_the_package_is_one_owner_wherever_it_is():
    source, installed = (made_in(file, owner=Owner("fixture", f"{file}::server")) for file in LAYOUTS[::2])
    assert accepts(baseline_of(entry_for(source)), installed)
    assert accepts(baseline_of(entry_for(installed)), source)


@pytest.mark.parametrize("file", ["tests/helpers.py", "site-packages/shards/io.py"])
def test_format_1_entry_for_anyone_needs_no_cache(file):
    baseline = parse_baseline(f"torchguard baseline, format 1\n* | fd | {file} | start", "known.txt")
    assert accepts(baseline, made_in(file))
    assert not accepts(baseline, made_in(file, "other"))


def test_comprehension_is_named_as_its_function():
    inner = CALLER._replace(function="<listcomp>")
    assert entry_for(Finding("fd", "fail", TEST, "", "file", inner, (inner, CALLER))).function == "test_a"


def test_entry_for_device_memory_matches_where_the_allocator_records_no_stacks():
    without_stack = Finding("cuda", "fail", TEST, "", "device_memory")
    baseline = baseline_of(entry_for(replace(without_stack, origin=CALLER, stack=(CALLER,))))
    assert accepts(baseline, without_stack)
    assert not accepts(baseline, replace(without_stack, owner=Owner("test", "tests/test_a.py::test_b")))
    assert not accepts(baseline, replace(without_stack, subject="stream"))
