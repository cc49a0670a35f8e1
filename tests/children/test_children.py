import os
import signal
import subprocess
import sys

import pytest
from harness import XDIST

from pytest_torchguard.children.entry import VARIABLE
from pytest_torchguard.system.unmocked import wait_until

CHILDREN = "--torchguard-children"
ABORTS = """
    import pytest, subprocess, sys

    def abort_at_exit():
        subprocess.run([sys.executable, "-c", "import atexit, os; atexit.register(os.abort)"])
"""


def finding_of(result, test):
    (finding,) = [each for each in result.findings + result.notes if each["owner"]["name"].endswith(test)]
    return finding


def test_status_that_nobody_read(suite):
    result = suite.check_scenario("statuses")
    assert result.status == 0
    assert "ended with status 3" in finding_of(result, "test_error_unread")["summary"]
    assert "died of SIGKILL" in finding_of(result, "test_killed_by_another_unread")["summary"]


def test_short_lived_children(suite):
    result = suite.ini("torchguard_exit_timeout = 4").check_scenario("short_lived_children", CHILDREN)
    subjects = {
        "test_abort_at_exit_under_each_start_method": "crash",
        "test_wrong_status": "wrong_status",
        "test_hang_at_exit": "hang",
        "test_hang_that_the_test_gives_up_on": "hang",
        "test_error_ignored_at_exit": "ignored_error",
        "test_signature_in_a_pipe": "ipc_producer_terminated",
        "test_hang_behind_a_shell": "hang",
        "test_interpreter_without_the_plugin": "unchecked",
    }
    assert {test: finding_of(result, test)["subject"] for test in subjects} == subjects
    assert len(finding_of(result, "test_abort_at_exit_under_each_start_method")["processes"]) == 3
    assert "died of SIGABRT at exit" in result.failure_of("test_script_of_a_launcher")
    assert "a child is unchecked: the plugin did not start in it" in result.output


def test_long_lived_children(suite):
    result = suite.check_scenario("long_lived_children", CHILDREN, "-p", "xdist", "-n1")
    finding = finding_of(result, "test_same_leak_in_two_ranks")
    assert len({process["pid"] for process in finding["processes"]}) == 2
    assert "KEPT" in finding["holder"]


def test_child_that_stays_in_native_code_is_unchecked(suite):
    suite.ini("torchguard_grace = 0").write("""
        import ctypes, functools, multiprocessing, operator, pytest

        def serve(connection):
            connection.recv()
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            # It sends an empty message and blocks, with no line of Python in between for a signal handler to run at.
            lock = functools.partial(libc.pthread_mutex_lock, mutex)
            send = functools.partial(libc.write, connection.fileno(), bytes(4), 4)
            list(map(operator.methodcaller("__call__"), [lock, send, lock]))

        @pytest.fixture(scope="module")
        def rank():
            ours, theirs = multiprocessing.Pipe()
            with ours, theirs:
                process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
                process.start()
                ours.send("a task")
                ours.recv_bytes()
                yield
                process.kill()
                process.join()

        def test_it(rank):
            pass
    """)
    result = suite.guarded(CHILDREN)
    assert (result.status, result.verdicts) == (0, [("test_it", "note", "process")])
    assert "did not answer" in result.notes[0]["summary"]


def test_only_marked_tests_have_their_children_guarded(suite):
    tests = """
    @pytest.mark.torchguard(children=True)
    def test_marked():
        abort_at_exit()

    @pytest.mark.torchguard
    def test_guarded_without_children():
        abort_at_exit()
    """
    assert suite.write(ABORTS + tests).plain().junit("failure") == ["test_marked"]


def test_the_ini_option_and_the_baseline(suite):
    tests = """
    def test_it():
        abort_at_exit()

    @pytest.mark.torchguard(children=False)
    def test_opted_out():
        abort_at_exit()
    """
    suite.ini("torchguard_children = true\ntorchguard_baseline = leaks.txt").write(ABORTS + tests)
    suite.guarded("--torchguard-update-baseline")
    result = suite.guarded("--torchguard-strict")
    assert (result.status, result.verdicts) == (0, [("test_it", "accepted", "exit")])


@pytest.mark.torch
def test_a_cache_in_a_child_is_accepted_only_for_its_test(suite):
    helper = """
        import functools, torch.distributed as dist

        @functools.cache
        def connect():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """
    tests = """
        import multiprocessing, helper

        def in_a_child():
            child = multiprocessing.get_context("fork").Process(target=helper.connect)
            child.start()
            child.join()

        def test_old():
            in_a_child()

        def test_new():
            in_a_child()
    """
    suite.ini("torchguard_baseline = leaks.txt").write(helper, "helper.py").write(tests)
    suite.guarded(CHILDREN, "--torchguard-update-baseline", "-k", "test_old")
    verdicts = suite.guarded(CHILDREN).verdicts
    assert sorted(verdicts) == [("test_new", "warn", "distributed"), ("test_old", "accepted", "distributed")]


POOL = """
    import concurrent.futures, multiprocessing, os, pytest, select, threading
    from multiprocessing.shared_memory import SharedMemory

    KEPT = []

    @pytest.fixture(scope="module")
    def pool():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as made:
            made.submit(int).result()
            yield made
"""


def test_a_rule_accepts_only_what_it_names(suite):
    tests = """
    def leak():
        for name in "allowed", "other":
            KEPT.append(open(name, "w"))
            os.environ[name] = "1"

    @pytest.mark.torchguard(allow=["fd:*/allowed", "state:env.allowed"])
    def test_in_a_child(pool):
        pool.submit(leak).result()

    @pytest.mark.torchguard(allow=["fd:*/allowed", "state:env.allowed"])
    def test_here():
        leak()
    """
    result = suite.write(POOL + tests).guarded(CHILDREN)

    def found(test):
        own = [each for each in result.findings + result.notes if each["owner"]["name"].endswith(test)]
        return [(each["severity"], each["summary"], each["origin"], each["holder"], each["fix"]) for each in own]

    assert found("test_in_a_child") == found("test_here")
    assert sorted(severity for severity, *_ in found("test_here")) == ["accepted", "fail", "note"]


def test_clean_up_in_children(suite):
    tests = """
    def leak():
        KEPT.append(open(__file__))
        os.environ["LEFT"] = "1"

    def is_clean():
        return KEPT[0].closed and "LEFT" not in os.environ

    def test_leaks(pool):
        pool.submit(leak).result()

    def test_later(pool):
        assert pool.submit(is_clean).result()

    def make_segment():
        SharedMemory(f"torchguard_test_{os.getppid()}", create=True, size=8).close()

    def test_segment():
        SharedMemory(create=True, size=8).unlink()  # starts the resource tracker, which would clean up after the run
        child = multiprocessing.get_context("fork").Process(target=make_segment)
        child.start()
        child.join()

    @pytest.fixture(scope="module")
    def fifo():
        os.mkfifo("fifo")
        with open("fifo", "r+b", buffering=0) as file:
            yield file

    def work_on():
        KEPT.append(open("fifo", "r+b", buffering=0))
        open("begun", "w").close()
        select.select([KEPT[-1].fileno()], [], [])
        return KEPT[-1].read(1)

    def test_task_goes_on(pool, fifo):
        KEPT.append(pool.submit(work_on))
        while not os.path.exists("begun"):
            select.select([], [], [], 0.01)

    def test_task_was_left_alone(pool, fifo):
        fifo.write(b"x")
        assert KEPT.pop().result() == b"x"
    """
    result = suite.ini("torchguard_grace = 0.2").write(POOL + tests).guarded(CHILDREN, "--torchguard-cleanup")
    details = {each["owner"]["name"].partition("::")[2]: each["details"] for each in result.findings}
    assert result.junit("failure") == sorted(details) == ["test_leaks", "test_segment", "test_task_goes_on"]
    assert details["test_segment"]["undone"] == "unlinked the segment"
    assert "undone" in details["test_leaks"]
    assert "middle of a task" in details["test_task_goes_on"]["not undone"]


def test_the_same_note_from_many_children_is_one(suite, mode):
    suite.write("""
        import pytest, subprocess, sys

        @pytest.mark.parametrize("number", range(10))
        def test_it(number):
            for _ in range(3):
                subprocess.run([sys.executable, "-S", "-c", str(number)])
    """)
    result = suite.guarded(CHILDREN, "-v", *mode)
    (note,) = result.notes
    assert (note["summary"].endswith("(30 children)"), len(note["processes"])) == (True, 30)
    assert note["details"]["also for"].endswith("and 6 more")
    assert "and 22 more" in " ".join(result.output.split())


@pytest.mark.parametrize("args", [(), XDIST, ("-o", "torchguard_exit_timeout=0")], ids=["serial", "xdist", "unwatched"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_leaves_no_folder(suite, args, send):
    (temporary := suite.path / "temporary").mkdir()
    suite.setenv("TMPDIR", str(temporary))
    os.mkfifo(suite.path / "running")
    suite.write("""
        import signal, subprocess, sys

        def test_it():
            subprocess.run([sys.executable, "-c", ""])
            open("running", "w").close()
            signal.pause()
    """)
    with suite.started(*suite.pytest_command("--torchguard", CHILDREN, *args)) as process:
        (suite.path / "running").read_text()
        assert list(temporary.rglob("torchguard-children-*"))
        send(process.pid, signal.SIGTERM)
        suite.finish(process)
        assert wait_until(lambda: not list(temporary.glob("torchguard-*")), 30)


def test_pth_file_loads_nothing_without_the_variable():
    code = "import sys; print([name for name in sys.modules if 'torchguard' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("content", [None, b"", b"no pickle"])
def test_a_config_that_is_gone_or_damaged_is_ignored(tmp_path, content):
    if content is not None:
        (tmp_path / "config").write_bytes(content)
    code = f"import os, socket; print({VARIABLE!r} in os.environ, socket.htons(0))"
    child = subprocess.run([sys.executable, "-c", code], env={VARIABLE: str(tmp_path / "config")}, capture_output=True)
    assert (child.returncode, child.stdout, child.stderr) == (0, b"False 0\n", b"")


def test_a_missing_pth_file_is_said(suite):
    suite.write("import pytest_torchguard.children.entry as entry; entry.PTH_FILE = 'missing.pth'", "conftest.py")
    result = suite.write("import os\ndef test_it(): os.system('true')").guarded(CHILDREN)
    assert "nothing found; missing.pth is not installed" in result.output


def test_a_forked_test_is_judged_in_its_fork(suite):
    tests = """
    from multiprocessing.shared_memory import SharedMemory
    KEPT = []

    def test_file():
        KEPT.append(open(__file__))

    def test_segment():
        SharedMemory(create=True, size=8).close()

    def test_process():
        subprocess.Popen(["sleep", "60"])

    def test_child():
        abort_at_exit()

    def test_block(leak_guard):
        with leak_guard.block():
            KEPT.append(open(__file__))
    """
    result = suite.write(ABORTS + tests).guarded(CHILDREN, "-p", "pytest_forked", "--forked")
    kinds = {"test_block": "fd", "test_child": "exit", "test_process": "process", "test_segment": "shm"}
    assert result.verdicts == [(test, "fail", kind) for test, kind in kinds.items()]
    assert (result.junit("failure"), result.report["guarded"], result.report["switched_off"]) == (list(kinds), 5, {})


@pytest.mark.torch
def test_ranks_that_never_destroy_their_group(suite):
    suite.setenv("GLOO_SOCKET_IFNAME", "lo")
    suite.write("""
        import multiprocessing.util, torch.distributed as dist, torch.multiprocessing as mp

        def rank_main(rank, path, destroy):
            dist.init_process_group("gloo", init_method=path.as_uri(), rank=rank, world_size=2)
            dist.barrier()
            if destroy:  # in an exit handler
                multiprocessing.util.Finalize(None, dist.destroy_process_group, exitpriority=0)

        def test_never(tmp_path):
            mp.start_processes(rank_main, (tmp_path / "store", False), 2, start_method="fork")

        def test_at_exit(tmp_path):
            mp.start_processes(rank_main, (tmp_path / "store", True), 2, start_method="fork")
    """)
    result = suite.guarded(CHILDREN)
    assert (result.status, result.verdicts) == (0, [("test_never", "warn", "distributed")])
    (finding,) = result.findings
    assert (finding["origin"]["function"], [each["rank"] for each in finding["processes"]]) == ("rank_main", [0, 1])
