import pytest

from pytest_torchguard.model import Coverage
from pytest_torchguard.policy.baseline import parse_baseline
from pytest_torchguard.policy.coverage import Covered
from pytest_torchguard.policy.renaming import renamed


def entries(*lines):
    return list(parse_baseline("\n".join(["torchguard baseline, format 3", *lines]), "").entries)


def pairs(stale, new, still_there=()):
    covered = Covered(Coverage(dict.fromkeys([*(entry.owner for entry in entries(*new)), *still_there], "passed")))
    return {str(old): str(entry) for old, entry in renamed(entries(*stale), entries(*new), covered).items()}


OLD = "t.py::TestA::test_old[x] | fd | t.py | test_old | 1 file"
CACHE = "* | fd | t.py | start | 1 file | kept by POOL"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (OLD, OLD.replace("test_old", "test_new")),
        (OLD, OLD.replace("TestA", "TestB")),
        (OLD, OLD.replace("t.py", "u.py")),
        (OLD, OLD.replace("[x]", "[y]")),
        (OLD.replace("| test_old", "| start"), OLD.replace("| test_old", "| launch")),
        (OLD.removesuffix(" | 1 file"), OLD.replace("test_old", "test_new")),
        (OLD.replace("1 file", "* file"), OLD.replace("test_old", "test_new")),
        (CACHE, CACHE.replace("POOL", "WORKERS")),
        ("t.py::test_old | exit | - | crash | 1 crash", "t.py::test_new | exit | - | crash | 1 crash"),
    ],
)
def test_one_name_differs(old, new):
    assert pairs([old], [new]) == {old: new}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (OLD, OLD.replace("test_old", "test_new").replace("TestA", "TestB")),
        (OLD, OLD.replace("test_old", "test_new").replace("1 file", "1 socket")),
        (OLD, OLD.replace("test_old", "test_new").replace("fd", "shm")),
        (OLD, OLD.replace("test_old", "test_new").replace("1 file", "7 file")),
        ("t.py::test | exit | - | crash", "t.py::test | exit | - | hang | 1 hang"),
        ("* | fd | t.py | start | 1 file", "t.py | fd | t.py | start | 1 file"),
    ],
)
def test_more_than_a_name_differs(old, new):
    assert pairs([old], [new]) == {}


def test_test_that_is_still_there_was_fixed():
    assert pairs([OLD], [OLD.replace("test_old", "test_new")], ["t.py::TestA::test_old[x]"]) == {}


def test_none_is_taken_where_two_could_be_meant():
    one, other = OLD.replace("test_old", "test_one"), OLD.replace("test_old", "test_other")
    assert pairs([OLD], [one, other]) == pairs([one, other], [OLD]) == {}


def test_every_entry_of_a_renamed_file_finds_its_own():
    stale = [OLD, OLD.replace("test_old", "test_other")]
    new = [line.replace("t.py", "u.py") for line in stale]
    assert pairs(stale, new) == dict(zip(stale, new, strict=True))
