import threading
from importlib import metadata

import pytest
from harness import LEAK

from pytest_torchguard.tracking.release import NotReleased, within_time_limit


def outcomes(result):
    """What was undone and what was not, for each owner and kind."""
    return {
        (each["owner"]["name"].split("::")[-1], each["kind"]): tuple(map(each["details"].get, ("undone", "not undone")))
        for each in result.findings + result.notes
    }


@pytest.mark.linux
def test_resources_are_released(suite, mode):
    result = suite.check_scenario("cleanup", "--torchguard-cleanup", "-otorchguard_grace=0.1", *mode)
    found = outcomes(result)
    assert {key: problem for key, (_, problem) in found.items() if problem} == {
        (
            "test_bare_descriptor",
            "fd",
        ): "no Python object owns the descriptor, and its number may be closed again",
        ("test_thread_with_a_file", "fd"): "a thread that still runs may be using it",
        ("test_thread_with_a_file", "thread"): "a thread can't be stopped safely from outside",
    }
    assert found["test_server", "thread"] == ("it ended as another leak was undone", None)
    assert found["test_accepted", "process"] == (None, None)
    assert "  undone      ended 2 processes by SIGTERM and then SIGKILL\n" in result.failure_of("test_stubborn_family")
    assert (result.report["exit"], "resource_tracker" in result.output) == ("clean", False)


@pytest.mark.linux
@pytest.mark.torch
def test_torchs_resources_and_settings_are_released(suite):
    suite.setenv("GLOO_SOCKET_IFNAME", "lo")
    suite.ini("torchguard_cleanup = true")
    result = suite.check_scenario("cleanup_torch", unless_skipped={"test_newer_precision_flags"})
    assert [key for key, (done, problem) in outcomes(result).items() if problem or not done] == []
    assert result.report["exit"] == "clean"


@pytest.mark.linux
@pytest.mark.torch
def test_each_row_of_state_is_put_back(suite):
    suite.write("def test_victim(): assert False", "test_victim.py")
    result = suite.check_scenario("state_rows", "--torchguard-cleanup", also_failing={"test_victim"})
    found = outcomes(result)
    operator = found.pop(("test_operator", "state"))
    assert set(found.values()) == {("put it back", None)}
    if not metadata.version("torch").startswith("2.0."):
        assert (operator, result.explanation_of("test_victim")) == (("removed it", None), "")


def test_a_leak_in_the_baseline_is_undone_too(suite):
    args = "--torchguard-cleanup", "--torchguard-baseline=leaks.txt"
    suite.write(LEAK + "def test_later(): assert KEPT[0].closed").guarded(*args, "--torchguard-update-baseline")
    result = suite.guarded(*args)
    assert (result.status, result.verdicts) == (0, [("test_leaks", "accepted", "fd")])


def test_a_projects_own_state_is_restored_if_it_can_be(suite):
    conftest = """
        from pytest_torchguard import State
        VALUES = {"runs": [], "plain": 0, "broken": 0, "stubborn": 0}

        def pytest_torchguard_state():
            return [
                State("runs", lambda: VALUES["runs"], lambda runs: VALUES.update(runs=runs)),
                State("plain", lambda: VALUES["plain"]),
                State("broken", lambda: VALUES["broken"], lambda value: 1 / value),
                State("stubborn", lambda: VALUES["stubborn"], lambda value: None),
            ]
    """
    suite.write(conftest, "conftest.py").write("""
        from conftest import VALUES
        def test_runs(): VALUES["runs"].append(1)
        def test_runs_again(): VALUES["runs"].append(2)
        def test_plain(): VALUES["plain"] = 1
        def test_broken(): VALUES["broken"] = 1
        def test_switched_off(): VALUES["broken"] = 2
        def test_stubborn(): VALUES["stubborn"] = 1
        def test_later(): assert VALUES["runs"] == []
    """)
    result = suite.guarded("--torchguard-cleanup")
    raised = "its restore() raised ZeroDivisionError: division by zero"
    assert {owner: outcome for (owner, _), outcome in outcomes(result).items()} == {
        "test_runs": ("put it back", None),
        "test_runs_again": ("put it back", None),
        "test_plain": (None, "it has no `restore` function"),
        "test_broken": (None, raised),
        "test_stubborn": (None, "it is still there after the attempt"),
    }
    assert "test_later" not in result.junit("failure")
    assert result.report["switched_off"] == {"state:broken": raised}


def test_a_call_that_hangs_is_given_up():
    hang = threading.Event()
    with pytest.raises(NotReleased, match="had not finished"):
        within_time_limit(hang.wait, 0.01)
    hang.set()


def test_files_of_an_object_whose_thread_runs_on_stay_open(suite):
    writer = """
        import atexit, threading

        class EventFileWriter:
            def __init__(self):
                self.file = open("events", "w")
                threading.Thread(target=threading.Event().wait, daemon=True).start()
                atexit.register(self.file.flush)
    """
    suite.write(writer, "board/event_file_writer.py")
    result = suite.write("from board.event_file_writer import *\ndef test_it(): EventFileWriter()").guarded(
        "--torchguard-cleanup"
    )
    assert result.verdicts == [("test_it", "fail", "thread")]
    assert "undone" not in result.findings[0]["details"]
