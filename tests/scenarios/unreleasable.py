"""What the test can't release, and what must not depend on a race."""

import gc
import mmap
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

FORK = multiprocessing.get_context("fork")
KEPT = []


def test_locals_behind_a_stored_import_error(tmp_path):
    import optional_at_import  # noqa: F401

    database = sqlite3.connect(tmp_path / "a.db")
    database.execute("create table t(x)")


def test_locals_behind_an_error_that_a_library_stores_later():
    import remembers

    file = open(__file__)
    remembers.try_it(file)


def test_leak_beside_such_an_error():
    import remembers

    KEPT.append(file := open(__file__))  # expect fail fd
    remembers.try_it(file)


def test_error_that_the_test_stores():
    file = open(__file__)  # expect fail fd
    with pytest.raises(OSError, match="not writable") as caught:
        file.write("")
    KEPT.append(caught)


@pytest.mark.parametrize("line", ["echo hi", "echo hi; exec >&-; sleep 0.1"])
def test_shell_behind_popen(line):
    assert os.popen(line).read() == "hi\n"


def test_pipe_of_a_dropped_popen():
    KEPT.append(subprocess.Popen(["sleep", "0.1"], stdout=subprocess.PIPE).stdout)  # expect fail process


def test_kept_popen_that_nobody_waits_for():
    KEPT.append(subprocess.Popen(["true"]))  # expect fail process


def test_terminated_child():
    worker = FORK.Process(target=time.sleep, args=(60,))
    worker.start()  # expect note process
    worker.terminate()


def stubborn(ready):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ready.set()
    time.sleep(4)


def test_child_that_ignores_it():
    worker = FORK.Process(target=stubborn, args=(ready := FORK.Event(),))
    worker.start()  # expect fail process
    ready.wait()
    worker.terminate()


def allocate_until_python_collects():
    """Without the GIL there are no generations, and every collection is a full one."""
    oldest = 0 if "free-threading" in sys.version else 2
    before, garbage = gc.get_stats()[oldest]["collections"], []
    while gc.get_stats()[oldest]["collections"] == before:
        garbage.append([])


def test_cycle_that_we_collect():
    cycle = [FORK.Pool(1)]  # expect warn process
    cycle.append(cycle)


def test_cycle_that_python_collects():
    cycle = [FORK.Pool(1)]  # expect warn process
    cycle.append(cycle)
    del cycle
    allocate_until_python_collects()


def test_cycle_that_the_user_collects():
    cycle = [FORK.Pool(1)]  # expect note process
    cycle.append(cycle)
    del cycle
    gc.collect()


def test_cycle_that_python_collects_before_the_user():
    cycle = [FORK.Pool(1)]  # expect note process
    cycle.append(cycle)
    del cycle
    allocate_until_python_collects()
    gc.collect()


def test_dropped_pool():
    FORK.Pool(1)


def test_executor_in_a_cycle():
    cycle = [ProcessPoolExecutor(1, FORK)]
    cycle.append(cycle)
    cycle[0].submit(int).result()  # expect warn process


def test_manager_in_a_cycle():
    cycle = [FORK.Manager()]  # expect warn process
    cycle.append(cycle)


def test_no_python_callback_could_swallow_a_signal_during_a_collection():
    with FORK.Pool(1):
        assert not any(hasattr(callback, "__code__") for callback in gc.callbacks)


def test_stopped_pool_in_a_cycle():
    with FORK.Pool(1) as pool:
        pool.cycle = pool


def test_cycle_of_an_expected_error():
    pool = FORK.Pool(1)
    with pytest.raises(ZeroDivisionError) as caught:
        1 / 0  # noqa: B018
    assert caught.typename, pool


@pytest.fixture(scope="session")
def source():
    return "wide"


def test_wide(source):
    pass


class TestNarrow:
    @pytest.fixture
    def source(self):
        return mmap.mmap(-1, 4096)

    def test_fixture_that_overrides_a_wider_one(self, source):
        pass


def beat(seconds, times):
    if times:
        timer = threading.Timer(seconds, beat, (seconds, times - 1))
        timer.daemon = True
        timer.start()  # expect fail thread of test_timer_that_never_stops


def test_timer_that_stops():
    beat(0.02, 5)


def test_timer_that_never_stops():
    beat(0.01, -1)


def test_thread_that_leaves_a_file_as_it_ends():
    threading.Timer(0.2, lambda: KEPT.append(open(__file__))).start()  # expect fail fd
