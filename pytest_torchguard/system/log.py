"""Records that one process appends for another to read. They outlive the writer, however it dies."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import sys
import tempfile
from pickle import UnpicklingError, dumps, load
from typing import Any

from pytest_torchguard.model import TestRecord
from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.patching import unpatched
from pytest_torchguard.system.unmocked import OwnDescriptor, exists, read_file, unmocked

#: Tells a new pytest where its mailbox is. The plugin unsets it, so that a nested pytest run does not use it.
MAILBOX_VARIABLE = "_PYTEST_TORCHGUARD_FOLDER"
_APPENDING = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_NO_ROOM = errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None)
#: A mailbox has a file by this name until a record is lost. Removing it works when no writing does.
_WHOLE = "whole"
_WORKER = "worker-"
#: A worker or child that outlives pytest may add a file to a mailbox that is being removed, but not once it is gone.
_TRIES_TO_REMOVE = 10
RECORDS_LOST = "the temporary folder is full, or `ulimit -f` is too low, so some of the plugin's records are lost"


class Log:
    """Any process can append to it, and each reads it at its own pace."""

    def __init__(self, path: str, read_from: int = 0) -> None:
        self.path = path
        self._read_to = read_from
        self._kept: OwnDescriptor | None = None

    @classmethod
    def unnamed(cls) -> Log:
        """For this process and its forks. It leaves no file behind."""
        log = cls("")
        if hasattr(os, "memfd_create"):
            fd = unpatched(os.memfd_create)("torchguard")
            log._kept = OwnDescriptor(f"/proc/self/fd/{fd}", _APPENDING)
            unmocked.close(fd)
        else:
            fd, path = tempfile.mkstemp(prefix="torchguard-")
            unmocked.close(fd)
            # On Windows an open file can't be unlinked, but can go when it is closed.
            log._kept = OwnDescriptor(path, _APPENDING | getattr(os, "O_TEMPORARY", 0))
            if sys.platform != "win32":
                os.unlink(path)
        return log

    def open(self) -> int:
        return unmocked.open(self.path, _APPENDING | os.O_CREAT, 0o600)

    def keep_open(self) -> None:
        """That is quicker, and works also when a test has used up all descriptors."""
        self._kept = OwnDescriptor(self.path, _APPENDING | os.O_CREAT)

    def close(self) -> None:
        if self._kept:
            self._kept.close()

    def _descriptor(self) -> tuple[int, bool]:
        """One that leads to the file, and whether it was opened just for this use."""
        if self._kept and self._kept.size() is not None:  # else a test has closed it
            return self._kept.fd, False
        return self.open(), True

    def append(self, record: object) -> None:
        try:
            self._append(dumps(record))
        except OSError as error:
            if error.errno in _NO_ROOM and self.path:
                with contextlib.suppress(OSError):
                    unmocked.unlink(f"{os.path.dirname(self.path)}/{_WHOLE}")
            raise

    def _append(self, data: bytes) -> None:
        (fd, is_new), written = self._descriptor(), 0
        try:
            while written < len(data):
                written += unmocked.write(fd, data[written:])
        except OSError:
            if written:  # half a record would make those after it unreadable
                os.ftruncate(fd, unmocked.fstat(fd).st_size - written)
            raise
        finally:
            if is_new:
                unmocked.close(fd)

    def size(self) -> int:
        if self._kept and (size := self._kept.size()) is not None:
            return size
        if not self.path:
            raise OSError("a test has closed the plugin's log")
        with IgnoreOSError():
            return unmocked.stat(self.path).st_size
        return 0

    def unread(self) -> list[Any]:
        start, end = self._read_to, self.size()
        if end <= start:
            return []
        fd, is_new = self._descriptor()
        try:
            stream = io.BytesIO(unmocked.pread(fd, end - start, start))
        finally:
            if is_new:
                unmocked.close(fd)
        records, whole = [], 0
        with contextlib.suppress(EOFError, UnpicklingError):  # the last may be only half written
            while True:
                records.append(load(stream))
                whole = stream.tell()
        self._read_to = start + whole
        return records


class Mailbox:
    """A private folder with a log for each name."""

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def create(cls, parent: Mailbox | None = None, prefix: str = "torchguard-") -> Mailbox:
        mailbox = cls(tempfile.mkdtemp(prefix=prefix, dir=parent.path if parent else None))
        mailbox.mark(_WHOLE)
        return mailbox

    def create_worker(self) -> Mailbox:
        return self.create(self, _WORKER)

    def remove(self) -> None:
        for _ in range(_TRIES_TO_REMOVE):
            shutil.rmtree(self.path, ignore_errors=True)
            if not exists(self.path):
                return

    def removal_command(self) -> list[str]:
        """For when no Python is left to call `remove`."""
        return ["/bin/sh", "-c", " || ".join(['rm -rf "$0"'] * _TRIES_TO_REMOVE), self.path]

    def mark(self, name: str) -> None:
        """Make an empty file. Unlike a record, that takes no room."""
        unmocked.close(self.log(name).open())

    def is_whole(self) -> bool:
        """False once a record has found no room."""
        return self.has(_WHOLE)

    def has_room_in(self, name: str) -> bool:
        """If not, the end of this text may be missing."""
        with contextlib.suppress(OSError), open(self.file(name), "ab", buffering=0) as file:
            size = file.tell()
            has_room = file.write(b"\n") == 1
            file.truncate(size)
            return has_room
        return False

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def log(self, name: str, read_from: int = 0) -> Log:
        return Log(self.file(name), read_from)

    def has(self, name: str) -> bool:
        return exists(self.file(name))

    def post(self, name: str, record: object) -> None:
        self.log(name).append(record)

    def try_to_post(self, name: str, record: object) -> None:
        """For a record that must fail no test. If the disk is full, `is_whole` tells of the loss."""
        with IgnoreOSError():
            self.post(name, record)

    def read(self, name: str) -> list[Any]:
        return self.log(name).unread()

    def last(self, name: str) -> Any:
        return next(reversed(self.read(name)), None)

    def text(self, name: str) -> str:
        """Of a file that something else than a `Log` has written, such as faulthandler."""
        return read_file(self.file(name)).decode(errors="replace") if self.has(name) else ""

    def tests(self) -> dict[str, TestRecord]:
        """The latest record of each test, in the order in which the tests started."""
        latest = {fields[0]: fields for fields in self.read("tests")}
        return {nodeid: TestRecord(*fields) for nodeid, fields in latest.items()}

    def running_tests(self) -> list[str]:
        return [test.nodeid for test in self.tests().values() if test.outcome == "running"]

    def workers(self) -> list[Mailbox]:
        return [Mailbox(self.file(name)) for name in sorted(os.listdir(self.path)) if name.startswith(_WORKER)]
