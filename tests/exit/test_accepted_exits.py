"""An accepted bad exit excuses only itself."""

import pytest
from harness import ABORT_AT_EXIT

SUITE = f"""
import os, pytest

def crash(name):
    if name in os.environ["CRASH"].split():
        {ABORT_AT_EXIT}

def test_old(): crash("old")
def test_clean(): pass
def test_new(): crash("new")

@pytest.mark.parametrize("case", ["a", "b"])
def test_cases(case): crash(case)
"""
OLD = "test_it.py::test_old | exit | - | crash | 1 crash"


@pytest.fixture
def run(suite):
    suite.ini("torchguard_baseline = known.txt").write(SUITE)

    def run(crashing, *args, entry=OLD):
        suite.setenv("CRASH", crashing)
        suite.write(f"torchguard baseline, format 3\n{entry}", "known.txt")
        result = suite.guarded("-pxdist", "-n1", *args)
        result.entries = (suite.path / "known.txt").read_text().splitlines()[1:]
        return result

    return run


def test_accepted_test_is_confirmed_by_two_replays(run):
    result = run("old", "--torchguard-strict")
    assert (result.status, result.replays, result.verdicts) == (0, 2, [("test_old", "accepted", "exit")])


def test_another_test_behind_the_accepted_one_fails(run):
    result = run("old new")
    assert (result.status, result.verdicts) == (1, [("test_new", "fail", "exit"), ("test_old", "accepted", "exit")])


def test_another_test_in_its_place_fails_and_the_entry_is_stale(run):
    result = run("new")
    assert (result.verdicts, result.report["stale"]) == ([("test_new", "fail", "exit")], [OLD])


def test_mark_excuses_only_its_own_test(run, suite):
    suite.write(SUITE.replace("def test_old", "@pytest.mark.torchguard(allow='exit:crash')\ndef test_old"))
    assert run("old new", entry="").junit("failure") == ["test_new"]


def test_entry_for_the_session_excuses_no_named_test(run):
    assert run("new", entry="session | exit | - | crash").junit("failure") == ["test_new"]


def test_accepted_import_excuses_no_test_of_another_file(run, suite):
    suite.write(f"{ABORT_AT_EXIT}\ndef test_imported(): pass", "test_import.py")
    result = run("new", entry="test_import.py | exit | - | crash")
    assert result.verdicts == [("test_import.py", "accepted", "exit"), ("test_new", "fail", "exit")]


def test_without_replays_it_is_assumed(run):
    result = run("old", "-otorchguard_bisect_budget=0.01")
    assert (result.status, result.verdicts) == (0, [("test_old", "accepted", "exit")])
    assert "not checked whether only what is accepted causes it" in result.output


def test_update_names_every_cause(run):
    result = run("old new b", "--torchguard-update-baseline", entry="")
    owners = [entry.split()[0].partition("::")[2] for entry in result.entries]
    assert (result.status, owners) == (0, ["test_cases[b]", "test_new", "test_old"])


def test_update_writes_no_entry_without_a_name(run):
    result = run("old", "--torchguard-update-baseline", "-otorchguard_bisect_budget=0", entry="")
    assert (result.status, result.entries) == (1, [])
    assert "Update again with a larger torchguard_bisect_budget" in result.output
