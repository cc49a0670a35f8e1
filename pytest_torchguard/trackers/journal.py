"""A log that this process and its forks all write, and that this process reads."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from pytest_torchguard.system.patching import unpatched
from pytest_torchguard.system.unmocked import OwnDescriptor, unmocked

_APPENDING = os.O_RDWR | os.O_APPEND


class Journal:
    """It is a file without a name, in memory where that is possible."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            fd = unpatched(os.memfd_create)("torchguard")
            self._file = OwnDescriptor(f"/proc/self/fd/{fd}", _APPENDING)
        else:
            fd, path = tempfile.mkstemp(prefix="torchguard-")
            self._file = OwnDescriptor(path, _APPENDING)
            os.unlink(path)
        unmocked.close(fd)
        self._read_to = 0

    def write(self, entry: list[Any]) -> None:
        if self._file.size() is not None:
            unmocked.write(self._file.fd, json.dumps(entry).encode() + b"\n")

    def unread(self) -> Iterator[list[Any]]:
        size = self._file.size()
        if size is None:
            raise OSError("a test closed the journal")
        if size > self._read_to:
            data = unmocked.pread(self._file.fd, size - self._read_to, self._read_to)
            for line in data[: data.rfind(b"\n") + 1].splitlines(keepends=True):
                self._read_to += len(line)
                yield json.loads(line)

    def close(self) -> None:
        self._file.close()
