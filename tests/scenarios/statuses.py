import multiprocessing
import os
import signal
import sys
import time

import pytest

FORK = multiprocessing.get_context("fork")


def sleep_once_ready(ready):
    signal.signal(signal.SIGTERM, lambda *args: sys.exit(1))
    ready.set()
    for _ in range(600):  # a signal that comes just before a sleep is handled only after it
        time.sleep(0.1)


def test_error_unread():
    child = FORK.Process(target=sys.exit, args=(3,))
    child.start()  # expect note exit
    child.join()


def test_killed_by_another_unread():
    child = multiprocessing.get_context("forkserver").Process(target=signal.raise_signal, args=(signal.SIGKILL,))
    child.start()  # expect note exit
    child.join()
    child.close()


def test_error_read():
    child = FORK.Process(target=sys.exit, args=(3,))
    child.start()
    child.join()
    assert child.exitcode == 3


def test_success_unread():
    child = FORK.Process(target=int)
    child.start()
    child.join()


def test_stopped_by_the_test():
    for stop in FORK.Process.terminate, FORK.Process.kill:
        child = FORK.Process(target=sleep_once_ready, args=(ready := FORK.Event(),))
        child.start()
        ready.wait()
        stop(child)
        child.join()


def test_stopped_after_it_had_died():
    child = FORK.Process(target=sys.exit, args=(3,))
    child.start()  # expect note exit
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    child.terminate()
    child.join()


@pytest.fixture(scope="module")
def checked_later():
    children = []
    yield children
    assert [child.exitcode for child in children] == [3]


def test_read_by_a_fixture(checked_later):
    checked_later.append(FORK.Process(target=sys.exit, args=(3,)))
    checked_later[0].start()
    checked_later[0].join()
