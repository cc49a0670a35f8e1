"""The back end for macOS and other systems without /proc. It lists /dev/fd, and asks psutil about processes."""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Callable
from typing import Any

import psutil

from pytest_torchguard.system.backend import UNNAMED_SEGMENT, Heap, ProcessInfo, Sizes, SpareDescriptor
from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.process_tree import UNANSWERED, command_line
from pytest_torchguard.system.unmocked import file_identity, unmocked

# On Linux, psutil's start time is the boot time, cut to a second, plus whole clock ticks. Elsewhere it is exact
# but for one tick, and a wide margin would take a reused pid for the process that had it before.
_ROUNDING = 1.1 if sys.platform == "linux" else 0.02
_MACOS_LONGEST_PATH = 1024


class Portable:
    blind_spots = "orphans, prefetched batch files, mapped files" + (", MPS memory" if sys.platform == "darwin" else "")

    def __init__(self) -> None:
        self._process_type = psutil.Process  # kept, because a test may replace it
        self._me = psutil.Process()
        self._heap_info = getattr(psutil, "heap_info", None)  # from 7.2 on
        self._started = self._me.create_time()
        self._children: list[psutil.Process] = []
        self._must_look = True
        self._starts = _Starts()
        self.spare = SpareDescriptor()

    def close(self) -> None:
        self._starts.close()
        self.spare.kept.close()

    def count_descriptors(self) -> int:
        return self._me.num_fds()

    def descriptors(self) -> set[int]:
        """psutil would list only sockets, and regular files that still have a name."""
        with contextlib.suppress(OSError):  # a test has used up every descriptor
            listed = set(map(int, unmocked.listdir("/dev/fd")))
            if len(listed) > 3:  # the BSDs list only the standard streams
                return listed
        return numbers_in_use(lambda fd: file_identity(fd) is not None)

    def target(self, fd: int) -> str:
        try:
            status = unmocked.fstat(fd)
        except OSError:
            return ""
        if stat.S_ISSOCK(status.st_mode):
            return f"socket:[{status.st_ino}]"
        if stat.S_ISFIFO(status.st_mode):  # on macOS, a kqueue too
            return f"pipe:[{status.st_ino}]"
        return self._path(fd, status) or f"anon_inode:[{status.st_ino}]"

    def _path(self, fd: int, status: os.stat_result) -> str:
        try:
            if unmocked.F_GETPATH is None and sys.platform == "linux":
                return unmocked.readlink(f"/dev/fd/{fd}")  # psutil leaves out deleted files, such as shared tensors
            if unmocked.F_GETPATH is None:
                return next((file.path for file in self._me.open_files() if file.fd == fd), "")
            answer = unmocked.fcntl(fd, unmocked.F_GETPATH, bytes(_MACOS_LONGEST_PATH))
        except UNANSWERED:
            # On macOS, a shared memory segment is the one thing that has neither a path nor a file type.
            return "" if stat.S_IFMT(status.st_mode) else UNNAMED_SEGMENT
        return os.fsdecode(answer.partition(b"\0")[0])

    def note_child(self, popen: Any) -> None:
        pass

    def children(self) -> list[int]:
        """psutil finds them by asking about every process of the system, so that is done only after a start."""
        self._must_look |= self._starts.any_since_last_time()
        # If there is no answer, repeat the last. After an empty one, the next test would be blamed for old children.
        with contextlib.suppress(*UNANSWERED):
            if psutil.Process is self._process_type:  # else psutil itself would call the test's mock
                known = self._me.children() if self._must_look else filter(psutil.Process.is_running, self._children)
                self._children, self._must_look = list(known), False
        return [child.pid for child in self._children]

    def children_of(self, pid: int) -> list[int]:
        with contextlib.suppress(*UNANSWERED):
            return [child.pid for child in self._process_type(pid).children()]
        return []

    def orphans(self, reaper: int | None) -> list[int]:
        return []

    def process(self, pid: int) -> ProcessInfo | None:
        with contextlib.suppress(*UNANSWERED):
            process = self._process_type(pid)
            return ProcessInfo(process.create_time(), self._is_zombie(process), process.ppid())
        return None

    def _is_zombie(self, process: psutil.Process) -> bool:
        return process.status() == psutil.STATUS_ZOMBIE

    def command(self, pid: int) -> str:
        with contextlib.suppress(*UNANSWERED):
            process = self._process_type(pid)
            return " ".join(command_line(process)) or process.name()  # a zombie, or another user's process
        return ""

    def variable(self, pid: int, name: str) -> str | None:
        return None  # only an orphan is asked, and those that this back end sees name their parent

    def is_on_a_core(self, native_id: int | None) -> bool:
        return False

    def now(self) -> tuple[float, float]:
        # Once the system's clock has been set, psutil shifts every start time. Our own shows by how much.
        me = self.process(self._me.pid) if sys.platform != "win32" else None
        margin = _ROUNDING + (abs(me.started - self._started) if me else 0)
        now = unmocked.time()
        return now - margin, now + margin

    def sizes(self) -> Sizes:
        return Sizes(self._me.memory_info().rss)

    def heap(self) -> Heap:
        return Heap(sum(self._heap_info())) if self._heap_info else Heap()

    def trim_heap(self) -> None:
        pass  # psutil does not tell when there is anything to give back

    def mappings(self) -> set[bytes]:
        return set()

    def unmapped_segments(self, prefixes: tuple[str, ...]) -> list[str]:
        return []


class _Starts:
    """Tells when this process may have started another, also in native code."""

    def __init__(self) -> None:
        self._queue: Any = None
        api: Any = select
        if hasattr(api, "kqueue"):  # a fork and a posix_spawn both post this event (xnu bsd/kern/kern_exec.c)
            self._queue, once_each = api.kqueue(), api.KQ_EV_ADD | api.KQ_EV_CLEAR
            self._queue.control([api.kevent(unmocked.getpid(), api.KQ_FILTER_PROC, once_each, api.KQ_NOTE_FORK)], 0)

    def close(self) -> None:
        if queue := self._queue:
            self._queue = None
            with IgnoreOSError():
                queue.close()

    def any_since_last_time(self) -> bool:
        try:
            if self._queue:
                return bool(self._queue.control(None, 1, 0))
            if hasattr(unmocked, "waitid"):  # this reaps none, and fails if there is no child at all
                unmocked.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except OSError as error:  # any other means that a test has closed the queue
            return not isinstance(error, ChildProcessError)
        return True


def numbers_in_use(is_used: Callable[[int], bool], *, step: int = 1, gap: int = 64, known: int = 0) -> set[int]:
    """Descriptors and handles are given out from the low numbers up, so they can be found without a listing.

    Each number is tried until `known` is passed and `gap` in a row are unused.
    """
    found: set[int] = set()
    number, last = 0, known
    while number <= last + gap * step:
        if is_used(number):
            found.add(number)
            last = max(last, number)
        number += step
    return found
