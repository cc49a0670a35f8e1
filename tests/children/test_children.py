import json
import sys

import pytest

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
        "test_isolated_interpreter": "unchecked",
    }
    assert {test: finding_of(result, test)["subject"] for test in subjects} == subjects
    assert len(finding_of(result, "test_abort_at_exit_under_each_start_method")["processes"]) == 3
    assert "died of SIGABRT at exit" in result.failure_of("test_script_of_a_launcher")
    assert "a child is unchecked: it ran with -I" in result.output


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


def test_a_child_is_as_without_the_guard(suite):
    script = """
        import os, pickle, sys, tempfile
        print(tempfile, pickle.dumps([open, os.kill]))
        print(sys.argv, sys.orig_argv, sys.path, sys.flags, sorted(os.environ.items()))
        print(sys.modules.get("sitecustomize"))
        open("no such file")
    """
    suite.write(script, "tools/script.py").write("", "tools/tempfile.py").write(
        "print('their own sitecustomize')", "site/sitecustomize.py"
    )
    suite.write("""
        import json, mmap, multiprocessing, os, pickle, subprocess, sys

        def show():
            print(sys.argv[0], sys.path, os.environ.get("PYTHONPATH"), vars(multiprocessing.current_process()).keys())
            print(pickle.dumps([open, os.kill]), isinstance(mmap.mmap(-1, 8), mmap.mmap))
            open("no such file")

        def test_it(capfd):
            statuses = [
                subprocess.call([sys.executable, *flags, "tools/script.py", "a b"], env=env)
                for flags, env in [([], {}), (["-u"], {"PYTHONPATH": "site"}), (["-S"], {})]
            ]
            for method in "fork", "spawn":
                child = multiprocessing.get_context(method).Process(target=show)
                child.start()
                child.join()
                statuses.append(child.exitcode)
            with open("seen.json", "w") as file:
                json.dump([statuses, *map(str.splitlines, capfd.readouterr())], file)
    """)

    def seen(*args):
        assert suite.plain(*args).status == 0
        return json.loads((suite.path / "seen.json").read_text())

    bare = seen("--no-torchguard")
    assert "their own sitecustomize" in bare[1]
    guarded = seen("--torchguard", CHILDREN)
    assert guarded[:2] == bare[:2]
    assert sys.version_info < (3, 11) or guarded[2] == bare[2]  # Python 3.10 keeps a line of ours in a traceback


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
