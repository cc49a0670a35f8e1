"""The back end for Windows.

A descriptor there is the C runtime's number for a file or a pipe. The system itself knows only handles, and so do
sockets, multiprocessing's pipes and most native code.
"""

import ctypes
import msvcrt
import os
import stat
import weakref
from collections.abc import Iterator
from ctypes import wintypes
from typing import Any

import psutil

from pytest_torchguard.system.backend import Heap, ProcessInfo, Sizes
from pytest_torchguard.system.portable import Portable, numbers_in_use

# Not the shared `ctypes.windll`, whose signatures others may set.
_kernel32, _winsock = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("ws2_32")  # type: ignore[attr-defined]
_kernel32.OpenProcess.restype = _kernel32.CreateToolhelp32Snapshot.restype = wintypes.HANDLE

_FILE_TYPE_DISK, _FILE_TYPE_PIPE = 1, 3
_SOL_SOCKET, _SO_TYPE = 0xFFFF, 0x1008
_SYNCHRONIZE, _SNAPSHOT_PROCESSES = 0x100000, 2
_GENERIC_READ, _SHARE_ALL_BUT_WRITING, _OPEN_EXISTING, _SHARING_VIOLATION = wintypes.DWORD(1 << 31), 5, 3, 32
_LONGEST_PATH = 32_768


class Windows(Portable):
    blind_spots = "most files, pipes and sockets of native code, mapped files"

    def __init__(self) -> None:
        super().__init__()
        self._highest_descriptor = 0
        self._noted: dict[int, _Child] = {}

    def close(self) -> None:
        super().close()
        self._noted.clear()

    def sizes(self) -> Sizes:
        return Sizes(self._me.memory_info().vms)  # here that is the private bytes. Windows trims the working set

    def heap(self) -> Heap:
        # `heap_info` walks the heap without its lock, while native threads use it (psutil psutil/arch/windows/heap.c).
        return Heap()

    def count_descriptors(self) -> int:
        return len(self.descriptors())

    def descriptors(self) -> set[int]:
        found = numbers_in_use(lambda fd: _handle_of(fd) is not None, known=self._highest_descriptor)
        self._highest_descriptor = max(found, default=0)
        return found

    def _path(self, fd: int, status: os.stat_result) -> str:
        if stat.S_ISCHR(status.st_mode):
            return "//./NUL"  # or the console, but `fstat` can't tell them apart
        return path_of_handle(_handle_of(fd) or 0)

    def note_child(self, popen: Any) -> None:
        if handle := _kernel32.OpenProcess(_SYNCHRONIZE, False, popen.pid):
            self._noted[popen.pid] = _Child(popen, wintypes.HANDLE(handle), self.now()[0])

    def process(self, pid: int) -> ProcessInfo | None:
        child = self._noted.get(pid)
        if child is None:
            return super().process(pid)
        # Windows has no zombies, but a Popen that nobody has waited for keeps its process object in the same way.
        ended = child.has_ended()
        return None if ended and child.was_waited_for() else ProcessInfo(child.started, ended, self._me.pid)

    def _is_zombie(self, process: psutil.Process) -> bool:
        return False  # asking for the status would read every thread of the system

    def command(self, pid: int) -> str:
        return super().command(pid) or (self._noted[pid].command() if pid in self._noted else "")

    def orphans(self, reaper: int | None) -> list[int]:
        """Nobody adopts an orphan here: it goes on naming its dead parent."""
        ended = {pid: child for pid, child in list(self._noted.items()) if child.has_ended()}
        found = []
        for pid, parent in _parents() if ended else ():
            # An older process names an earlier owner of that pid.
            if parent in ended and (info := self.process(pid)) and info.started >= ended[parent].started:
                found.append(pid)
        for pid, child in ended.items():
            if child.was_waited_for():
                del self._noted[pid]
        return found


class _Child:
    """A process that Python started. While we have it open, no other process can get its pid."""

    def __init__(self, popen: Any, handle: wintypes.HANDLE, started: float) -> None:
        self.started = started
        self._popen = weakref.ref(popen)
        self._handle = handle
        weakref.finalize(self, _kernel32.CloseHandle, handle)

    def command(self) -> str:
        args = getattr(self._popen(), "args", "")
        return " ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)

    def has_ended(self) -> bool:
        return bool(_kernel32.WaitForSingleObject(self._handle, 0) == 0)

    def was_waited_for(self) -> bool:
        popen = self._popen()
        return popen is None or popen.returncode is not None


class _ProcessEntry(ctypes.Structure):
    """PROCESSENTRY32W."""

    _fields_ = (
        ("size", wintypes.DWORD),
        ("usage", wintypes.DWORD),
        ("pid", wintypes.DWORD),
        ("heap", ctypes.c_size_t),
        ("module", wintypes.DWORD),
        ("threads", wintypes.DWORD),
        ("parent", wintypes.DWORD),
        ("priority", wintypes.LONG),
        ("flags", wintypes.DWORD),
        ("program", wintypes.WCHAR * wintypes.MAX_PATH),
    )


def _parents() -> Iterator[tuple[int, int]]:
    """Each process with its parent. psutil would list all processes anew for each."""
    snapshot = wintypes.HANDLE(_kernel32.CreateToolhelp32Snapshot(_SNAPSHOT_PROCESSES, 0))
    entry = _ProcessEntry(size=ctypes.sizeof(_ProcessEntry))
    try:
        more = _kernel32.Process32FirstW(snapshot, ctypes.byref(entry))
        while more:
            yield entry.pid, entry.parent
            more = _kernel32.Process32NextW(snapshot, ctypes.byref(entry))
    finally:
        _kernel32.CloseHandle(snapshot)


def _handle_of(fd: int) -> int | None:
    try:
        return int(msvcrt.get_osfhandle(fd))  # type: ignore[attr-defined]
    except OSError:
        return None


def _is_open(handle: int) -> bool:
    return bool(_kernel32.GetHandleInformation(wintypes.HANDLE(handle), ctypes.byref(wintypes.DWORD())))


def handles_without_descriptor() -> set[int]:
    # Handles are multiples of 4. The system adds them in pages of 256, and may use a page's in any order.
    handles = numbers_in_use(_is_open, step=4, gap=256)
    return handles.difference(map(_handle_of, numbers_in_use(lambda fd: _handle_of(fd) is not None)))


def is_open_for_writing(path: str) -> bool:
    """By any process. Windows then refuses to open it for someone who would not share it with a writer."""
    handle = _kernel32.CreateFileW(path, _GENERIC_READ, _SHARE_ALL_BUT_WRITING, None, _OPEN_EXISTING, 0, None)
    if handle == -1:
        return bool(ctypes.get_last_error() == _SHARING_VIOLATION)  # type: ignore[attr-defined]
    _kernel32.CloseHandle(handle)
    return False


def is_socket(handle: int) -> bool:
    if _kernel32.GetFileType(wintypes.HANDLE(handle)) != _FILE_TYPE_PIPE:
        return False
    value, size = ctypes.c_int(), ctypes.c_int(ctypes.sizeof(ctypes.c_int))
    arguments = wintypes.HANDLE(handle), _SOL_SOCKET, _SO_TYPE, ctypes.byref(value), ctypes.byref(size)
    return bool(_winsock.getsockopt(*arguments) == 0)


def path_of_handle(handle: int) -> str:
    """With forward slashes, so that a rule reads the same on every system. Empty if it is closed, or is no file."""
    # Asking a pipe for its name would wait for any read that another thread has begun.
    if _kernel32.GetFileType(wintypes.HANDLE(handle)) != _FILE_TYPE_DISK:
        return ""
    buffer = ctypes.create_unicode_buffer(_LONGEST_PATH)
    _kernel32.GetFinalPathNameByHandleW(wintypes.HANDLE(handle), buffer, len(buffer), 0)
    return buffer.value.replace("\\", "/").replace("//?/UNC/", "//").removeprefix("//?/")
