"""Private references to the calls that tests like to fake.

pyfakefs and freezegun rewrite module attributes, also those bound by `from os import ...`.
They leave the attributes of an object alone.
"""

import os
import threading
import time
from collections.abc import Callable

from pytest_torchguard.system.faults import IgnoreOSError

#: A device and an inode.
Identity = tuple[int, int]


class _Calls:
    def __init__(self) -> None:
        self.close = os.close
        self.fstat = os.fstat
        self.getcwd = os.getcwd
        self.getpid = os.getpid
        self.kill = os.kill
        self.listdir = os.listdir
        self.lstat = os.lstat
        self.lseek = os.lseek
        self.open = os.open
        self.read = os.read
        self.readlink = os.readlink
        self.stat = os.stat
        self.truncate = os.truncate
        self.unlink = os.unlink
        self.write = os.write
        self.monotonic = time.monotonic
        self.sleep = time.sleep
        self.time = time.time
        self.get_ident = threading.get_ident
        self.threads = threading.enumerate
        if os.name == "posix":
            import fcntl

            self.fcntl = fcntl.fcntl
            self.F_GETPATH: int | None = getattr(fcntl, "F_GETPATH", None)  # only macOS has it
            self.pread = os.pread
            self.clock_gettime = time.clock_gettime
        else:
            self.pread = self._seek_and_read
        if hasattr(os, "waitid"):
            self.waitid = os.waitid

    def _seek_and_read(self, fd: int, length: int, offset: int, /) -> bytes:
        self.lseek(fd, offset, os.SEEK_SET)
        return self.read(fd, length)


unmocked = _Calls()


def read_file(path: str) -> bytes:
    fd = unmocked.open(path, os.O_RDONLY)
    try:
        chunks = []
        while chunk := unmocked.read(fd, 65536):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        unmocked.close(fd)


def exists(path: str) -> bool:
    with IgnoreOSError():
        unmocked.stat(path)
        return True
    return False


def file_identity(fd: int) -> Identity | None:
    """None if the descriptor is closed."""
    with IgnoreOSError():
        status = unmocked.fstat(fd)
        return status.st_dev, status.st_ino
    return None


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    """Returns whether it was done in time."""
    deadline, pause = unmocked.monotonic() + seconds, 0.0002
    while not done():
        if unmocked.monotonic() >= deadline:
            return False
        unmocked.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True


class OwnDescriptor:
    """One that the plugin keeps open. A test may close it, and the number may then be someone else's."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.fd = unmocked.open(path, flags, 0o600)
        self._identity = file_identity(self.fd)

    def size(self) -> int | None:
        """None if it is no longer ours."""
        try:
            status = unmocked.fstat(self.fd)
        except OSError:
            return None
        return status.st_size if (status.st_dev, status.st_ino) == self._identity else None

    def close(self) -> None:
        if self.size() is not None:
            unmocked.close(self.fd)
        self._identity = None  # someone else may open the same file under this number
