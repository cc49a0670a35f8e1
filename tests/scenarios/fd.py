import ctypes
import gc
import io
import logging
import os
import socket
import sqlite3
import tempfile
import threading

KEPT = []
PLACEHOLDER = os.open(os.devnull, os.O_RDONLY)
STANDING = open(__file__)


def test_file_kept(tmp_path):
    KEPT.append(open(tmp_path / "log", "w"))  # expect fail fd


def test_file_closed(tmp_path):
    with open(tmp_path / "log", "w") as file:
        KEPT.append(file)


def test_file_kept_through_pathlib(tmp_path):
    KEPT.append((tmp_path / "log").open("w"))  # expect fail fd


def test_many_files_from_one_line(tmp_path):
    for number in range(5):
        KEPT.append(open(tmp_path / f"{number}", "w"))  # expect fail fd


def test_file_in_a_cycle_is_collected(tmp_path):
    cycle = [open(tmp_path / "log", "w")]
    cycle.append(cycle)
    gc.collect()


class ClosesWhenCollected:
    def __init__(self):
        self.cycle, self.file = self, open(__file__)
        KEPT.append(self.file)

    def __del__(self):
        self.file.close()


def test_kept_file_is_closed_by_young_garbage():
    ClosesWhenCollected()


def test_kept_file_is_closed_by_old_garbage():
    closer = ClosesWhenCollected()
    gc.collect()
    del closer


def test_raw_descriptor():
    os.open(__file__, os.O_RDONLY)  # expect fail fd


def test_raw_descriptor_closed():
    os.close(os.open(__file__, os.O_RDONLY))


def test_mkstemp(tmp_path):
    tempfile.mkstemp(dir=tmp_path)  # expect fail fd


def test_number_reused():
    fd = os.open(__file__, os.O_RDONLY)
    os.dup2(fd, PLACEHOLDER)  # expect fail fd
    os.close(fd)


def test_descriptor_redirected_and_restored():
    saved, other = os.dup(STANDING.fileno()), os.open(os.devnull, os.O_RDONLY)
    os.dup2(other, STANDING.fileno())
    os.dup2(saved, STANDING.fileno())
    os.close(saved)
    os.close(other)


def test_object_around_an_old_descriptor():
    KEPT.append(open(STANDING.fileno(), closefd=False))


def test_pipe():
    os.pipe()  # expect fail fd


def test_listener():
    KEPT.append(socket.create_server(("127.0.0.1", 0)))  # expect fail fd


def test_sockets_closed():
    for end in socket.socketpair():
        end.close()


def test_native_file():
    KEPT.append(io.FileIO(__file__))  # expect fail fd without origin


def test_database_kept(tmp_path):
    KEPT.append(sqlite3.connect(tmp_path / "db"))  # expect fail fd


def test_database_closed(tmp_path):
    sqlite3.connect(tmp_path / "db").close()


def test_log_handler(tmp_path):
    logging.getLogger("trainer").addHandler(logging.FileHandler(tmp_path / "log"))  # expect fail fd


def test_closed_by_a_thread_soon_after():
    threading.Timer(0.1, open(__file__).close).start()


def test_builtin_fixtures(capfd, caplog, tmp_path):
    os.write(1, b"raw")
    logging.getLogger().warning("%s", open(__file__))
    assert capfd.readouterr().out == "raw"


def test_keeps_a_file_for_the_next():
    KEPT.append(open(__file__))  # expect fail fd


def test_native_file_in_place_of_that_one():
    KEPT.pop().close()
    ctypes.CDLL(None).open(os.__file__.encode(), os.O_RDONLY)  # expect fail fd without origin
