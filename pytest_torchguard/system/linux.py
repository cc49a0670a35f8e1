"""The fast back end, which reads /proc."""

import functools
import os
import re
import sys
import time
from typing import Any

from pytest_torchguard.system.backend import ProcessInfo, Sizes, SpareDescriptor, is_running
from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.malloc import Malloc
from pytest_torchguard.system.unmocked import OwnDescriptor, exists, read_file, unmocked, wait_until

FD_FOLDER = "/proc/self/fd"
_SECONDS_FOR_AN_EXEC = 0.25
_SIZES_FILE = "/proc/self/statm"


def available() -> bool:
    return sys.platform == "linux" and exists(f"/proc/self/task/{unmocked.getpid()}/children")


class Linux:
    blind_spots = ""

    def __init__(self) -> None:
        self._ticks = os.sysconf("SC_CLK_TCK")
        self._page_size = os.sysconf("SC_PAGE_SIZE")
        self._clock = time.CLOCK_BOOTTIME
        self._children_file = f"/proc/self/task/{unmocked.getpid()}/children"
        # Every poll reads these three. Keeping them open halves its cost.
        self._children = OwnDescriptor(self._children_file)
        self.spare = SpareDescriptor(FD_FOLDER)
        self._sizes = OwnDescriptor(_SIZES_FILE)
        malloc = Malloc()
        self.heap, self.trim_heap = malloc.heap, malloc.trim
        self._read = self.spare.lend_to
        self._processes_in = functools.lru_cache(self._without_threads)  # most polls find what the last has found
        #: False once a test has closed our descriptors. Their numbers may then stand for other files.
        self._intact = True

    def close(self) -> None:
        self._intact = False
        self._children.close()
        self.spare.kept.close()
        self._sizes.close()

    def count_descriptors(self) -> int:
        size = self.spare.kept.size()
        if size is None:
            self._intact, size = False, unmocked.stat(FD_FOLDER).st_size
        # Since Linux 6.2 the folder's size is the count. Before that it is 0.
        return size or len(self._read(unmocked.listdir, FD_FOLDER)) - 1

    def descriptors(self) -> set[int]:
        """It includes the descriptor that did the listing, which is closed by now."""
        return set(map(int, self._read(unmocked.listdir, FD_FOLDER)))

    def target(self, fd: int) -> str:
        with IgnoreOSError():
            return unmocked.readlink(f"{FD_FOLDER}/{fd}")
        return ""

    def note_child(self, popen: Any) -> None:
        pass

    def children(self) -> list[int]:
        try:
            if self._intact and not unmocked.pread(self._children.fd, 1, 0):
                return []
        except OSError:
            pass  # a test has closed it
        return list(self._processes_in(self._read(read_file, self._children_file)))

    def children_of(self, pid: int) -> list[int]:
        return list(self._processes_in(self._process_file(pid, f"task/{pid}/children")))

    def _without_threads(self, children: bytes) -> tuple[int, ...]:
        """gVisor lists each thread of a child too (gvisor pkg/sentry/kernel/task_start.go)."""
        return tuple(pid for pid in map(int, children.split()) if not self._is_thread(pid))

    def _is_thread(self, pid: int) -> bool:
        process = re.search(rb"\nTgid:\s*(\d+)", self._process_file(pid, "status"))
        return process is not None and int(process[1]) != pid

    def orphans(self, reaper: int | None) -> list[int]:
        return self.children_of(reaper) if reaper else []

    def _process_file(self, pid: int, name: str) -> bytes:
        try:
            return self._read(read_file, f"/proc/{pid}/{name}")
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return b""

    def process(self, pid: int) -> ProcessInfo | None:
        fields = self._process_file(pid, "stat").rpartition(b")")[2].split()
        if not fields:
            return None
        return ProcessInfo(int(fields[19]), fields[0] == b"Z", int(fields[1]), int(fields[3]))

    def command(self, pid: int) -> str:
        line = self._process_file(pid, "cmdline") or self._process_file(pid, "comm")
        return line.replace(b"\0", b" ").decode(errors="replace").strip()

    def variable(self, pid: int, name: str) -> str | None:
        text = b""

        def is_readable() -> bool:
            nonlocal text
            text = self._process_file(pid, "environ")
            return bool(text) or not is_running(self, pid)

        wait_until(is_readable, _SECONDS_FOR_AN_EXEC)  # the file is empty in the middle of one
        pairs = (os.fsdecode(entry).partition("=") for entry in text.split(b"\0"))
        return next((value for key, _, value in pairs if key == name), None)

    def is_on_a_core(self, native_id: int | None) -> bool:
        state = self._process_file(unmocked.getpid(), f"task/{native_id}/stat").rpartition(b")")[2]
        return state.startswith(b" R")

    def now(self) -> tuple[float, float]:
        tick = int(unmocked.clock_gettime(self._clock) * self._ticks)
        return tick, tick + 1

    def sizes(self) -> Sizes:
        try:
            return self._sizes_in(unmocked.pread(self._sizes.fd, 128, 0) if self._intact else b"")
        except (OSError, ValueError):  # a test has closed it
            return self._sizes_in(self._read(read_file, _SIZES_FILE))

    def _sizes_in(self, line: bytes) -> Sizes:
        mapped, resident, shared, _ = line.split(maxsplit=3)
        return Sizes((int(resident) - int(shared)) * self._page_size, int(mapped) * self._page_size)

    def mappings(self) -> set[bytes]:
        return set(self._read(read_file, "/proc/self/maps").split(b"\n")[:-1])

    def unmapped_segments(self, prefixes: tuple[str, ...]) -> list[str]:
        names = self._read(unmocked.listdir, "/dev/shm") if exists("/dev/shm") else []
        paths = [f"/dev/shm/{name}" for name in names if name.startswith(prefixes)]
        mapped = set(self._read(read_file, "/proc/self/maps").split()) if paths else set()
        return [path for path in paths if path.encode() not in mapped]
