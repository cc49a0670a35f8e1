"""The back end for systems without /proc, which asks psutil."""

import contextlib
import stat

import psutil

from pytest_torchguard.system.backend import ProcessInfo
from pytest_torchguard.system.unmocked import unmocked

# psutil's start time is the boot time, cut to a second, plus whole clock ticks.
_ROUNDING = 1.1


class Portable:
    blind_spots = "pipes made by native code, prefetched batch files"

    def __init__(self) -> None:
        self._process_type = psutil.Process  # kept, because a test may replace it
        self._me = psutil.Process()

    def close(self) -> None:
        pass

    def count_descriptors(self) -> int:
        return self._me.num_fds() if hasattr(self._me, "num_fds") else len(self.descriptors())

    def descriptors(self) -> set[int]:
        files = {file.fd for file in self._me.open_files()}
        return (files | {socket.fd for socket in self._me.net_connections("all")}) - {-1}

    def target(self, fd: int) -> str:
        try:
            status = unmocked.fstat(fd)
        except OSError:
            return ""
        if stat.S_ISSOCK(status.st_mode):
            return f"socket:[{status.st_ino}]"
        if stat.S_ISFIFO(status.st_mode):
            return f"pipe:[{status.st_ino}]"
        return next((file.path for file in self._me.open_files() if file.fd == fd), f"descriptor {fd}")

    def children(self) -> list[int]:
        return self.children_of(self._me.pid)

    def children_of(self, pid: int) -> list[int]:
        with contextlib.suppress(psutil.Error):
            return [child.pid for child in self._process_type(pid).children()]
        return []

    def process(self, pid: int) -> ProcessInfo | None:
        with contextlib.suppress(psutil.Error):
            process = self._process_type(pid)
            zombie = process.status() == psutil.STATUS_ZOMBIE
            return ProcessInfo(process.create_time(), zombie, process.ppid())
        return None

    def command(self, pid: int) -> str:
        with contextlib.suppress(psutil.Error):
            process = self._process_type(pid)
            with contextlib.suppress(psutil.ZombieProcess):
                return " ".join(process.cmdline())
            return process.name()
        return ""

    def now(self) -> tuple[float, float]:
        now = unmocked.time()
        return now - _ROUNDING, now + _ROUNDING

    def unmapped_segments(self, prefixes: tuple[str, ...]) -> list[str]:
        return []
