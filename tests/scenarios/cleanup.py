"""Each leaking test is followed by one that passes only if --torchguard-cleanup has undone the leak, or has not."""

import atexit
import contextlib
import http.server
import logging
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest

KEPT = {}
SHARED_EXECUTOR = ProcessPoolExecutor(1)
STUBBORN_FAMILY = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
time.sleep(60)
"""


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def start_a_child():
    return os.posix_spawnp("sleep", ["sleep", "60"], os.environ)


def test_file(tmp_path):
    KEPT["file"] = open(tmp_path / "log", "w")  # expect fail fd
    KEPT["file"].write("buffered")


def test_file_is_flushed():
    with open(KEPT["file"].name) as file:
        assert (KEPT["file"].closed, file.read()) == (True, "buffered")


def test_archive(tmp_path):
    KEPT["archive"] = zipfile.ZipFile(tmp_path / "data.zip", "w")  # expect fail fd


def test_archive_is_complete():
    assert zipfile.is_zipfile(KEPT["archive"].filename)


def test_database(tmp_path):
    KEPT["database"] = sqlite3.connect(tmp_path / "runs.db")  # expect fail fd


def test_database_is_closed():
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        KEPT["database"].execute("select 1")


def test_pipe():
    KEPT["pipe"] = multiprocessing.Pipe()  # expect fail fd


def test_pipe_is_closed():
    assert [end.closed for end in KEPT["pipe"]] == [True, True]


def test_handler(tmp_path):
    logging.getLogger("train").addHandler(logging.FileHandler(tmp_path / "log"))  # expect fail fd


def test_handler_is_removed():
    assert logging.getLogger("train").handlers == []


def test_bare_descriptor():
    KEPT["number"] = os.open(os.devnull, os.O_RDONLY)  # expect fail fd


def test_bare_descriptor_is_left():
    os.close(KEPT["number"])


def test_listener():
    KEPT["listener"] = socket.create_server(("127.0.0.1", 0))  # expect fail fd
    KEPT["address"] = KEPT["listener"].getsockname()


def test_listeners_port_is_free():
    socket.create_server(KEPT["address"]).close()


def test_server():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)  # expect fail fd
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()  # expect fail thread
    KEPT["address"] = server.server_address


def test_servers_port_is_free():
    socket.create_server(KEPT["address"]).close()


def test_thread_with_a_file():
    KEPT["stop"], KEPT["its file"] = threading.Event(), open(__file__)  # expect fail fd
    KEPT["thread"] = threading.Thread(target=lambda file: KEPT["stop"].wait(), args=(KEPT["its file"],), daemon=True)
    KEPT["thread"].start()  # expect fail thread


def test_thread_and_its_file_are_left():
    assert KEPT["thread"].is_alive()
    assert not KEPT["its file"].closed
    KEPT["stop"].set()
    KEPT["thread"].join()


def test_stubborn_family():
    command = sys.executable, "-c", STUBBORN_FAMILY
    KEPT["parent"] = subprocess.Popen(command, stdout=subprocess.PIPE)  # expect fail process
    KEPT["grandchild"] = int(KEPT["parent"].stdout.readline())


def test_family_is_killed():
    assert (KEPT["parent"].returncode, KEPT["parent"].stdout.closed) == (-signal.SIGKILL, True)
    assert has_ended(KEPT["grandchild"])


def test_process():
    KEPT["process"] = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    KEPT["process"].start()  # expect fail process


def test_process_is_terminated():
    assert KEPT["process"].exitcode == -signal.SIGTERM


def test_pool():
    KEPT["pool"] = multiprocessing.get_context("fork").Pool(2)  # expect fail process
    KEPT["workers child"] = KEPT["pool"].apply(start_a_child)


def test_executor():
    KEPT["executor"] = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    KEPT["executor"].submit(time.sleep, 60)  # expect fail process


def test_manager():
    KEPT["manager"] = multiprocessing.get_context("fork").Manager()  # expect fail process


def test_pools_are_shut_down():
    assert multiprocessing.active_children() == []
    assert has_ended(KEPT["workers child"])


def test_pool_of_the_module():
    assert SHARED_EXECUTOR.submit(abs, -1).result() == 1


def test_pool_of_the_module_is_left():
    assert SHARED_EXECUTOR.submit(abs, -2).result() == 2
    SHARED_EXECUTOR.shutdown()


def test_segment():
    block = SharedMemory(create=True, size=8)  # expect fail shm
    block.close()
    KEPT["segment"] = block.name


def test_segment_is_unlinked():
    with pytest.raises(FileNotFoundError):
        SharedMemory(KEPT["segment"])


@pytest.mark.torchguard(allow="process")
def test_accepted():
    KEPT["accepted"] = subprocess.Popen(["sleep", "60"])  # expect accepted process
    atexit.register(lambda: (KEPT["accepted"].kill(), KEPT["accepted"].wait()))


def test_accepted_is_left():
    assert KEPT["accepted"].poll() is None


def test_block(leak_guard):
    with leak_guard.block():
        os.environ["IN_A_BLOCK"] = "1"  # expect note state
    assert "IN_A_BLOCK" in os.environ


@pytest.fixture(scope="class")
def sets_a_variable():
    os.environ["OF_A_FIXTURE"] = "1"  # expect note state


@pytest.mark.usefixtures("sets_a_variable")
class TestUnderAFixture:
    def test_removes_it(self):
        del os.environ["OF_A_FIXTURE"]  # expect note state

    def test_it_is_back(self):
        assert "OF_A_FIXTURE" in os.environ


def test_variables_are_removed():
    assert not {"IN_A_BLOCK", "OF_A_FIXTURE"} & os.environ.keys()
