"""The stacks of every process, when a test stalls or times out."""

import os
import re
import subprocess
import sys

import pytest
from harness import needs_pystack

pytestmark = pytest.mark.linux

#: `test_stalls` waits until the outer test lets it go on. A library of `PyDLL` keeps the GIL meanwhile.
STALLS = """
import ctypes, os

def wait_in_native_code():
    os.close(ctypes.{library}(None).open(b"go", os.O_RDONLY))

def test_stalls():
    wait_in_native_code()
"""
FAMILY = """
import multiprocessing, subprocess, pytest

def all_reduce(connection):
    connection.send("here"), connection.recv()

def load_batch(connection):
    connection.send("here"), connection.recv()

def train(rank, connection):
    load_batch(connection) if rank == 1 else all_reduce(connection)

@pytest.fixture(scope="module", autouse=True)
def family():
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(4)]
    ranks = [context.Process(target=train, args=(rank, pipes[rank][1])) for rank in range(3)]
    for rank in ranks:
        rank.start()
    with context.Pool(1) as pool, subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        task = pool.apply_async(load_batch, (pipes[3][1],))
        for ours, _ in pipes:
            ours.recv()
        yield
        for ours, _ in pipes:
            ours.send("go on")
        task.get()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0

def test_starts_the_family(): pass
"""


def stall(suite, *args, launcher=()):
    """The stacks of `test_stalls` as {who: the frames}, and the run's status."""
    os.mkfifo(suite.path / "go")
    command = *launcher, *suite.pytest_command("-otorchguard_stall=0.5", *args)
    with suite.started(*command, stderr=subprocess.PIPE, text=True) as process, process.stderr:
        assert any("test_stalls has run for more than 0.5 s" in line for line in process.stderr)
        (suite.path / "go").write_text("")
        return stacks_in(process.stderr.read()), suite.finish(process).status


def stacks_in(text):
    print(text)
    assert "The stacks" not in text, "they were shown twice"
    groups = re.findall(r"^  (\S.*)\n((?:      .*\n)+)", re.sub(r" \(pid \d+\)", "", text), re.MULTILINE)
    return dict(groups)


@needs_pystack
@pytest.mark.parametrize("flags", [[], ["--torchguard", "--torchguard-children"]], ids=["unguarded", "children"])
def test_stall_shows_each_role_with_the_odd_rank_first_and_disturbs_nothing(suite, flags):
    stacks, status = stall(suite.write(FAMILY + STALLS.format(library="PyDLL")), *flags)
    assert status == 0
    assert "in wait_in_native_code" in stacks["pytest"]
    assert "_pytest" not in stacks["pytest"]
    assert "in load_batch" in stacks["rank 1"]
    assert "in load_batch" in stacks["pool worker"]
    assert "in all_reduce" in stacks["rank 0, rank 2"]
    assert list(stacks).index("rank 1") < list(stacks).index("rank 0, rank 2")
    assert "no stack, because" in stacks["cat"]


def test_stall_in_an_xdist_worker_is_shown_once(suite):
    stacks, status = stall(suite.write(STALLS.format(library="CDLL")), "--torchguard", "-pxdist", "-n1")
    assert status == 0
    assert "in wait_in_native_code" in stacks["pytest"]


def test_without_pystack_pytest_shows_its_own_stack_and_names_the_extra(suite):
    suite.write("raise ImportError", "hidden/pystack.py").write(FAMILY + STALLS.format(library="CDLL"))
    stacks, status = stall(suite, launcher=["env", f"PYTHONPATH={suite.path / 'hidden'}"])
    assert status == 0
    assert "in wait_in_native_code" in stacks.pop("pytest")
    assert "pip install pystack" in "".join(stacks.values())


@needs_pystack
def test_process_that_may_not_be_traced(suite):
    # PR_SET_DUMPABLE stops all but root from tracing it, and PR_CAPBSET_DROP of CAP_SYS_PTRACE stops root.
    suite.write(STALLS.format(library="PyDLL") + "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")
    drop = "import ctypes, os, sys; ctypes.CDLL(None).prctl(24, 19, 0, 0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    stacks, status = stall(suite, launcher=[sys.executable, "-c", drop])
    assert status == 0
    assert "there is no right to trace it" in stacks["pytest"]


def test_stall_option_says_so_if_there_is_no_watcher(suite):
    result = suite.write("def test_it(): pass").plain("-otorchguard_stall=5", "-otorchguard_exit_timeout=0")
    assert "stalls can't be shown: torchguard_exit_timeout is 0" in result.output


@pytest.mark.torch
@needs_pystack
def test_timeout_shows_where_a_loader_worker_is(suite):
    suite.write("""
        import multiprocessing, pytest
        from torch.utils.data import DataLoader

        STUCK, GO_ON = multiprocessing.get_context("fork").Event(), multiprocessing.get_context("fork").Event()

        def decode(batch):
            STUCK.set()
            GO_ON.wait()

        @pytest.fixture
        def batches():
            batches = iter(DataLoader(range(1), num_workers=1, collate_fn=decode, multiprocessing_context="fork"))
            STUCK.wait()
            yield batches
            GO_ON.set()
            list(batches)

        @pytest.mark.timeout(0.2, func_only=True)
        def test_reads(batches):
            next(batches)
    """)
    result = suite.guarded("-ptimeout")
    assert (result.status, result.verdicts) == (1, [])
    assert "Timeout" in result.failure_of("test_reads")
    stacks = stacks_in(result.output.partition("test_reads has timed out. The stacks")[2])
    assert "in decode" in stacks["loader worker"]


def test_frames_whose_path_is_not_ascii(suite):
    stacks, status = stall(suite.write(STALLS.format(library="CDLL"), "项目/test_it.py"))
    assert "项目/test_it.py:4 in wait_in_native_code" in stacks["pytest"]
    assert status == 0
