"""These get the same verdicts on every system and every Python, whatever its default start method."""

import asyncio
import concurrent.futures
import io
import mmap
import multiprocessing
import os
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
from multiprocessing.shared_memory import SharedMemory

import pytest

KEPT = []
READS_STDIN = [sys.executable, "-c", "import sys; sys.stdin.read()"]
STARTS_A_SLEEPER = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
OLD_SOCKET, REPLACED_SOCKET = socket.socket(), socket.socket()


def with_tls(sock):
    return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).wrap_socket(sock, server_side=True)


@pytest.fixture(scope="module")
def server():
    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener, connections
    for connection in connections:
        connection.close()


def test_file_kept(tmp_path):
    KEPT.append(open(tmp_path / "log", "w"))  # expect fail fd


def test_file_closed(tmp_path):
    (tmp_path / "log").write_text("done")


def test_native_file_kept():
    KEPT.append(io.FileIO(__file__))  # expect fail fd without origin


def test_database_kept(tmp_path):
    KEPT.append(sqlite3.connect(tmp_path / "db"))  # expect fail fd


def test_database_closed(tmp_path):
    KEPT.append(sqlite3.connect(tmp_path / "db"))
    KEPT[-1].close()


def test_mapped_file_kept():
    with open(__file__) as file:
        KEPT.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))  # expect fail fd


def test_mapped_file_closed():
    with open(__file__) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        KEPT.append(mapping)


def test_pipe_left_open():
    os.pipe()  # expect fail fd


def test_socket_kept():
    KEPT.append(socket.create_server(("127.0.0.1", 0)))  # expect fail fd


def test_socket_kept_on_the_number_of_a_closed_one():
    REPLACED_SOCKET.close()
    socket.socket().close()
    KEPT.append(socket.socket())  # expect fail fd


def test_socket_detached():
    socket.socket().detach()  # expect fail fd


def test_socket_detached_and_closed():
    socket.close(socket.socket().detach())


def test_socket_kept_under_tls():
    plain = socket.socket()  # expect fail fd
    KEPT.append(with_tls(plain))


def test_old_socket_put_under_tls():
    KEPT.append(with_tls(OLD_SOCKET))


def test_sockets_closed():
    for end in socket.socketpair():
        KEPT.append(end)
        end.close()


def test_connection_that_the_fixture_holds(server):
    listener, connections = server
    with socket.create_connection(listener.getsockname()):
        connections.append(listener.accept()[0])


def test_connection_kept(server):
    listener, _ = server
    with socket.create_connection(listener.getsockname()):
        KEPT.append(listener.accept()[0])  # expect fail fd


def test_event_loop_kept():
    KEPT.append(asyncio.new_event_loop())  # expect fail fd


def test_event_loop_closed():
    asyncio.run(asyncio.sleep(0))


def test_multiprocessing_pipe_kept():
    KEPT.append(multiprocessing.Pipe())  # expect fail fd


def test_multiprocessing_pipe_closed():
    for end in multiprocessing.Pipe():
        KEPT.append(end)
        end.close()


def test_segment_kept():
    KEPT.append(SharedMemory(create=True, size=64))  # expect fail shm


def test_segment_closed_but_not_unlinked():
    SharedMemory(create=True, size=64).close()  # expect fail shm


def test_segment_unlinked_but_kept_open():
    KEPT.append(SharedMemory(create=True, size=64))  # expect fail shm
    KEPT[-1].unlink()


def test_segment_unlinked():
    block = SharedMemory(create=True, size=64)
    block.close()
    block.unlink()


def test_child_with_its_pipes():
    KEPT.append(subprocess.Popen(READS_STDIN, stdin=subprocess.PIPE, stdout=subprocess.PIPE))  # expect fail process


def test_child_waited_for():
    subprocess.run(READS_STDIN, input=b"", capture_output=True, check=True)


def test_child_never_waited_for():
    child = subprocess.Popen([sys.executable, "-c", ""], stdout=subprocess.PIPE)  # expect fail process
    KEPT.append(child)
    child.stdout.read()


def test_orphan():
    subprocess.run([sys.executable, "-c", STARTS_A_SLEEPER], check=True)  # expect fail process


def test_process_left_running():
    multiprocessing.Process(target=time.sleep, args=(600,), daemon=True).start()  # expect fail process


def test_process_joined_and_kept():
    KEPT.append(multiprocessing.Process(target=int))
    KEPT[-1].start()
    KEPT[-1].join()


def test_pool_kept():
    KEPT.append(multiprocessing.Pool(1))  # expect fail process


def test_pool_closed():
    with multiprocessing.Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    KEPT.append(pool)


def test_executor_kept():
    KEPT.append(concurrent.futures.ProcessPoolExecutor(1))
    assert KEPT[-1].submit(abs, -1).result() == 1  # expect fail process


def test_executor_shut_down():
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        assert executor.submit(abs, -1).result() == 1


def test_manager_shut_down():
    with multiprocessing.Manager() as manager:
        KEPT.append(manager.list([1]))
        assert KEPT[-1][0] == 1


def test_queue_closed():
    queue = multiprocessing.Queue()
    queue.put(1)
    assert queue.get() == 1
    queue.close()
    queue.join_thread()


def test_thread_left_running():
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # expect fail thread


def test_thread_that_ends_soon():
    threading.Timer(0.1, int).start()


def test_anonymous_mapping_kept():
    KEPT.append(mmap.mmap(-1, 4096))  # expect fail shm


def test_first_heap_arena():
    assert multiprocessing.Value("i", 1).value == 1
