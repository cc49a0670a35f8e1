"""What an older object makes for itself is not the test's. What a test puts into one still is."""

import functools
import logging.handlers
import multiprocessing
import os
import socket
import sqlite3
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

FORK = multiprocessing.get_context("fork")
KEPT, OPTIONS = [], SimpleNamespace()


def logger(name, handler):
    logging.getLogger(name).addHandler(handler)
    return name


class Forwards(logging.Handler):
    sock = None

    def emit(self, record):
        self.sock = self.sock or socket.socket()  # never the test's


class Store:
    def __init__(self):
        self.files, self.worker = [], None

    @functools.cached_property
    def index(self):
        return open(__file__)

    def query(self):
        self.database = sqlite3.connect("store.db")

    def add(self):
        self.files.append(open(__file__))  # expect fail fd of test_older_objects_list

    def submit(self):
        self.worker = threading.Thread(target=threading.Event().wait, daemon=True)
        self.worker.start()  # expect note thread of test_older_objects_thread


class Replaced(Store):
    def connect(self):
        self.file = open(__file__)  # expect fail fd of test_new_object_under_an_old_name


LATE = logger("late", logging.FileHandler("late.log", delay=True))
ROTATES = logger("rotates", logging.handlers.RotatingFileHandler("rotates.log", maxBytes=5, backupCount=1))
SENDS = logger("sends", logging.handlers.DatagramHandler("127.0.0.1", 9))
FORWARDS = logger("forwards", Forwards())
MANAGER, IDLE_MANAGER = FORK.Manager(), multiprocessing.managers.SyncManager(ctx=FORK)
RESULTS, QUEUE = MANAGER.dict(), FORK.Queue()
THREADS, PROCESSES = ThreadPoolExecutor(1), ProcessPoolExecutor(1, FORK)
STORE, APP, CURRENT = Store(), SimpleNamespace(store=Store()), Replaced()


@pytest.mark.parametrize("name", [LATE, ROTATES, FORWARDS])
@pytest.mark.parametrize("again", [False, True])
def test_handler(name, again):
    logging.getLogger(name).error("one message")


def test_handler_that_connects():
    logging.getLogger(SENDS).handlers[0].createSocket()


def test_own_handler_that_opens_late():
    logging.getLogger("own").addHandler(logging.FileHandler(os.devnull, delay=True))
    logging.getLogger("own").error("one message")  # expect fail fd


@pytest.fixture(scope="module")
def fixtures_log():
    logger("fixture", logging.FileHandler(os.devnull, delay=True))


@pytest.fixture(scope="module")
def removes_it():
    yield
    logging.getLogger("fixture").handlers.pop().close()


def test_handler_of_a_fixture_that_does_not_hold_it(fixtures_log, removes_it):
    logging.getLogger("fixture").error("one message")


@pytest.mark.parametrize("number", [1, 2])
def test_proxy_queue_and_executors(number):
    RESULTS[number] = number
    QUEUE.put(number)
    assert QUEUE.get() == THREADS.submit(abs, number).result() == PROCESSES.submit(abs, number).result()


def test_manager_that_the_test_starts():
    IDLE_MANAGER.start()  # expect fail process


@pytest.fixture(scope="module")
def shelf():
    return KEPT


def test_own_executor_that_a_fixture_keeps(shelf):
    shelf.append(ThreadPoolExecutor(1))
    shelf[-1].submit(int).result()  # expect fail thread of shelf


def test_attributes_made_on_first_use():
    assert STORE.index is not APP.store.index
    STORE.query()


def test_older_objects_thread():
    STORE.submit()


def test_older_objects_list():
    STORE.add()


def test_attribute_that_the_test_sets():
    OPTIONS.log = open(__file__)  # expect fail fd


def test_new_object_under_an_old_name():
    global CURRENT
    CURRENT = Replaced()
    CURRENT.connect()
