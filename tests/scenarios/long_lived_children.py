"""Run with --torchguard-children."""

import concurrent.futures
import multiprocessing
import socket
import socketserver
import subprocess
import sys
import threading
import time

import pytest

FORK, SPAWN = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")
KEPT = []


def start_late(go):
    go.wait()
    KEPT.append(open(__file__))


@pytest.fixture(scope="module")
def go():
    return SPAWN.Event()


@pytest.fixture(scope="module")
def pool(go):
    with SPAWN.Pool(1, start_late, (go,)) as pool:
        yield pool


def test_pool_starts_during_a_test(pool, go):
    go.set()
    assert pool.apply(abs, (-1,)) == 1


def keep_a_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # expect fail thread of test_task_leaks


def test_task_leaks(pool):
    pool.apply(keep_a_thread)


def open_and_close():
    open(__file__).close()


def test_task_cleans_up(pool):
    pool.apply(open_and_close)


def keep_for_a_fixture():
    KEPT.append(open(__file__))


@pytest.fixture(scope="class")
def kept_in_pool(pool):
    pool.apply(keep_for_a_fixture)
    yield
    pool.apply(close_the_last)


def close_the_last():
    KEPT.pop().close()


def forget_to_close():
    KEPT.insert(0, open(__file__))  # expect fail fd of left_in_pool


@pytest.fixture(scope="class")
def left_in_pool(pool):
    pool.apply(forget_to_close)


class TestFixturesThatUseThePool:
    def test_it(self, left_in_pool, kept_in_pool):
        pass


@pytest.fixture(scope="module")
def executor():
    """It starts its worker in the first test that uses it."""
    with concurrent.futures.ProcessPoolExecutor(1, SPAWN, keep_for_a_fixture) as executor:
        yield executor


def keep_in_a_new_worker():
    KEPT.append(open(__file__))  # expect fail fd of test_first_task_of_an_executor


def test_first_task_of_an_executor(executor):
    executor.submit(keep_in_a_new_worker).result()


def test_next_task_of_an_executor(executor):
    executor.submit(open_and_close).result()


def serve(connection):
    while task := connection.recv():
        result = task(connection)  # noqa: F841  (it keeps the last result until the next)


@pytest.fixture(scope="module")
def ranks():
    pipes = [FORK.Pipe() for _ in range(2)]
    processes = [FORK.Process(target=serve, args=(theirs,)) for _, theirs in pipes]
    for process in processes:
        process.start()

    def run(task):
        for ours, _ in pipes:
            ours.send(task)
            ours.recv()

    yield run
    for process, (ours, theirs) in zip(processes, pipes, strict=True):
        with ours, theirs:
            ours.send(None)
            process.join()


def close_after_answering(connection):
    with open(__file__):
        connection.send("done")
        time.sleep(0.2)


def test_clean_up_after_the_answer(ranks):
    ranks(close_after_answering)


def return_a_file(connection):
    connection.send("done")
    return open(__file__)


def test_last_result_is_no_leak(ranks):
    ranks(return_a_file)


def keep_in_each_rank(connection):
    KEPT.append(open(__file__))  # expect fail fd of test_same_leak_in_two_ranks
    connection.send("done")


def test_same_leak_in_two_ranks(ranks):
    ranks(keep_in_each_rank)


@pytest.fixture(scope="module")
def script():
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process
        process.communicate()


def test_script_that_reads_stdin(script):
    script.stdin.write(b"leak\n")
    script.stdin.flush()
    assert script.stdout.readline()


def accept_and_keep(listener):
    while True:
        answer(*listener.accept())  # expect fail fd of test_server_keeps_a_connection


def answer(connection, address):
    if connection.recv(1) == b"k":
        KEPT.append(connection)
        connection.send(b"y")
    else:
        connection.close()


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        if self.request.recv(1) == b"k":
            KEPT.append(open(__file__))  # expect fail fd of test_server_in_select_keeps_a_file
        self.request.send(b"y")


def serve_forever(listener):
    server = socketserver.TCPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever(poll_interval=600)


def client_of(target):
    def ask(word):
        with socket.create_connection(listener.getsockname()) as connection:
            connection.send(word)
            connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = FORK.Process(target=target, args=(listener,))
        process.start()
        ask(b"-")
        yield ask
        process.kill()
        process.join()


@pytest.fixture(scope="module")
def server():
    yield from client_of(accept_and_keep)


@pytest.fixture(scope="module")
def selecting_server():
    yield from client_of(serve_forever)


def test_servers_clean_up(server, selecting_server):
    server(b"-")
    selecting_server(b"-")


def test_server_keeps_a_connection(server):
    server(b"k")


def test_server_in_select_keeps_a_file(selecting_server):
    selecting_server(b"k")


class OpensWhenUnpickled:
    def __reduce__(self):
        return open_on_arrival, ()


def open_on_arrival():
    KEPT.append(open(__file__))  # expect fail fd of test_leak_while_the_task_is_unpickled


def test_leak_while_the_task_is_unpickled(executor):
    executor.submit(id, OpensWhenUnpickled()).result()


if __name__ == "__main__":
    keep_for_a_fixture()
    for _ in sys.stdin:
        KEPT.append(open(__file__))  # expect fail fd of test_script_that_reads_stdin
        print("done", flush=True)
