"""Descriptors that native code opens. Only a Python holder, or a name on disk, proves a leak."""

import _socket
import ctypes
import logging
import mmap
import os
import select
import sqlite3

import pytest

KEPT = []
LIBC = ctypes.CDLL(None)


def test_pipe_that_nothing_holds():
    assert LIBC.pipe((ctypes.c_int * 2)()) == 0  # expect note fd without origin


def test_socket_that_nothing_holds():
    assert LIBC.socket(_socket.AF_INET, _socket.SOCK_STREAM, 0) > 0  # expect note fd without origin


def test_device_that_nothing_holds():
    assert LIBC.open(b"/dev/zero", os.O_RDONLY) > 0  # expect note fd without origin


def test_named_file_needs_no_holder():
    assert LIBC.open(os.fsencode(__file__), os.O_RDONLY) > 0  # expect fail fd without origin


def test_epoll_kept():
    KEPT.append(select.epoll())  # expect fail fd without origin


def test_epoll_closed():
    with select.epoll() as poller:
        KEPT.append(poller)


def test_bare_socket_kept():
    KEPT.append(_socket.socket())  # expect fail fd without origin


def test_mapped_file_kept():
    with open(__file__, "rb") as file:
        KEPT.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))  # expect fail fd


def with_wal(path):
    connection = sqlite3.connect(path)  # expect fail fd of test_own_database_beside_the_fixtures
    connection.execute("pragma journal_mode=wal")
    return connection


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def database(folder):
    connection = with_wal(folder / "runs.db")
    yield connection
    connection.close()


def test_fixtures_database_opens_its_wal(database):
    database.execute("create table runs(loss)")


def test_closed_connection_whose_file_sqlite_keeps(database, folder):
    KEPT.append(second := sqlite3.connect(folder / "runs.db"))
    assert second.execute("select * from runs").fetchall() == []
    second.close()


def test_own_database_beside_the_fixtures(database, folder):
    KEPT.append(with_wal(folder / "other.db"))
    KEPT[-1].execute("create table runs(loss)")


def test_a_folder_is_not_the_files_below_it(folder):
    (folder / "shard").write_text("1")
    assert LIBC.open(os.fsencode(folder / "shard"), os.O_RDONLY) > 0  # expect fail fd without origin


@pytest.fixture(scope="module")
def logger():
    logger = logging.getLogger("trainer")
    yield logger
    logger.handlers.pop().close()


def test_handler_on_the_fixtures_logger(logger, tmp_path):
    logger.addHandler(logging.FileHandler(tmp_path / "log"))


def test_handler_on_another_logger(logger, tmp_path):
    logging.getLogger("metrics").addHandler(logging.FileHandler(tmp_path / "log"))  # expect fail fd
