"""What the trackers need to know from the operating system."""

import errno
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from pytest_torchguard.system.unmocked import OwnDescriptor

T = TypeVar("T")

#: The target of a shared memory segment's descriptor, where the system does not tell its name.
UNNAMED_SEGMENT = "anon_inode:[shared memory]"


class ProcessInfo(NamedTuple):
    #: On the clock of `Backend.now`. Together with the pid, it identifies the process.
    started: float
    zombie: bool
    parent: int
    #: The pid of the process that began its session, if the system tells.
    session: int = 0


class Sizes(NamedTuple):
    """Of this process, in bytes."""

    #: What it has in RAM, without files and shared memory where the system tells them apart.
    resident: int
    #: The total of `Backend.mappings`, at a small part of their cost.
    mapped: int = 0


class Heap(NamedTuple):
    """What `malloc` has, in bytes. Each is 0 where it does not tell."""

    used: int = 0
    free: int = 0


class SpareDescriptor:
    """Kept so that the plugin can still open a file after a test has used up every descriptor."""

    def __init__(self, path: str = os.devnull) -> None:
        self._path = path
        self.kept = OwnDescriptor(path)

    def lend_to(self, call: Callable[..., T], *args: object) -> T:
        try:
            return call(*args)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
        self.kept.close()
        try:
            return call(*args)
        finally:
            self.kept = OwnDescriptor(self._path)


class Backend(Protocol):
    #: What this back end cannot see, for the header. Empty if it sees everything.
    blind_spots: str
    spare: SpareDescriptor

    def count_descriptors(self) -> int: ...

    def descriptors(self) -> set[int]: ...

    def target(self, fd: int) -> str:
        """A path with forward slashes, `pipe:[...]`, `socket:[...]` or `anon_inode:...`."""

    def note_child(self, popen: Any) -> None:
        """Python has started a process. `popen` has its `pid`, and gets a `returncode` once it is waited for."""

    def children(self) -> list[int]:
        """The children of this process. It may leave out those that another thread started."""

    def children_of(self, pid: int) -> list[int]: ...

    def orphans(self, reaper: int | None) -> list[int]:
        """Descendants whose parent has ended. `reaper` is the pid of the process that adopts them, if any does."""

    def process(self, pid: int) -> ProcessInfo | None: ...

    def command(self, pid: int) -> str: ...

    def variable(self, pid: int, name: str) -> str | None:
        """From the environment that its program was started with. None if that can't be read."""

    def is_on_a_core(self, native_id: int | None) -> bool:
        """Whether this thread of ours runs right now, or would if a core were free. False if the system can't tell."""

    def now(self) -> tuple[float, float]:
        """The earliest and the latest start time that a process beginning now could show."""

    def unmapped_segments(self, prefixes: tuple[str, ...]) -> list[str]:
        """The paths of the shared memory files with these prefixes that this process has not mapped."""

    def sizes(self) -> Sizes: ...

    def heap(self) -> Heap:
        """It takes longer the more free blocks there are."""

    def trim_heap(self) -> None:
        """Give the pages of `Heap.free` back to the system."""

    def mappings(self) -> set[bytes]:
        """This process's address ranges, as lines of /proc/self/maps. Empty if the system does not tell."""

    def close(self) -> None:
        """Give its descriptors back. It still works then, but more slowly."""


def open_backend() -> Backend:
    # Only one of these is ever needed, and the last two import psutil, which is slow.
    from pytest_torchguard.system import linux

    if linux.available():
        return linux.Linux()
    if sys.platform == "win32":
        from pytest_torchguard.system.windows import Windows

        return Windows()
    from pytest_torchguard.system.portable import Portable

    return Portable()


def is_running(system: Backend, pid: int) -> bool:
    info = system.process(pid)
    return info is not None and not info.zombie


def is_path(target: str) -> bool:
    return target.startswith("/") or target[1:3] == ":/"


def is_segment(target: str) -> bool:
    return target.startswith("/dev/shm/") or target == UNNAMED_SEGMENT
