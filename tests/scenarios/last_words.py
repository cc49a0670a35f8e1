"""What torch's native code writes as a child's exit goes wrong. No flag guards these children."""

import concurrent.futures
import multiprocessing
import os
import shlex
import subprocess
import sys

import pytest

FORK = multiprocessing.get_context("fork")
DRIVER = "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: driver shutting down\n"
WARNING = (
    "[rank1]:[W1230 01:02:03.456789 CUDAGuardImpl.h:119] Warning: CUDA warning: driver shutting down (function f)\n"
)
PRODUCER = "[W CudaIPCTypes.cpp:15] Producer process has been terminated before all shared CUDA tensors released.\n"
THREAD = "terminate called without an active exception\n"


def write(text, status):
    os.write(2, text.encode())
    os._exit(status)


def script(text, status=0):
    return [sys.executable, "-Sc", f"import os; os.write(2, {text.encode()!r}); os._exit({status})"]


def test_process():
    child = FORK.Process(target=write, args=(DRIVER, 134))
    child.start()  # expect fail exit
    child.join()


def test_warning_with_status_0():
    subprocess.check_output(script(WARNING))  # expect fail exit


def test_producer():
    subprocess.run(script(PRODUCER))  # expect fail exit


def test_thread_behind_a_shell():
    os.system(shlex.join(script(THREAD, 134)))  # expect fail exit


def test_executors_worker():
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as executor:
        executor.submit(write, DRIVER, 134).exception()  # expect fail exit


@pytest.fixture
def joined_in_teardown():
    child = subprocess.Popen(script(DRIVER, 134))  # expect fail exit of test_words_in_an_earlier_phase
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    yield
    child.wait()


def test_words_in_an_earlier_phase(joined_in_teardown):
    pass


@pytest.fixture(scope="class")
def server():
    waits = ["sh", "-c", f"read line; {shlex.join(script(DRIVER, 134))}"]
    with subprocess.Popen(waits, stdin=subprocess.PIPE):  # expect fail exit
        yield


class TestBesideAServer:
    def test_clean_child(self, server):
        subprocess.run(["true"])

    def test_own_child(self, server):
        subprocess.run(script(PRODUCER))  # expect fail exit


def test_captures_and_prints_them():
    sys.stderr.write(subprocess.run(script(DRIVER, 134), capture_output=True, text=True).stderr)


def test_passes_them_on_while_the_child_runs():
    with subprocess.Popen(script(DRIVER, 134), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        os.write(2, child.stdout.read())


def test_reads_them_by_capfd(capfd):
    subprocess.run(script(DRIVER, 134))
    assert capfd.readouterr().err == DRIVER


def test_prints_them_around_a_child():
    os.write(2, DRIVER.encode())
    subprocess.run(["false"])
    os.write(2, DRIVER.encode())


def test_child_only_mentions_them():
    subprocess.run(script("RuntimeError: CUDA error: driver shutting down\n", 1))
