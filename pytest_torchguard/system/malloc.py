"""The statistics of glibc's allocator. psutil's `heap_info` lacks the free bytes, and its import is slow."""

import ctypes

from pytest_torchguard.system.backend import Heap

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


class Malloc:
    def __init__(self) -> None:
        libc = ctypes.PyDLL(None)  # it keeps the GIL, which a busy thread would give back only after 5 ms
        # musl has neither, and glibc has the first from 2.33 on.
        self._info, self._trim = getattr(libc, "mallinfo2", None), getattr(libc, "malloc_trim", None)
        if self._info:
            self._info.restype = _Mallinfo2

    def heap(self) -> Heap:
        if not self._info:
            return Heap()
        info = self._info()
        return Heap(info.uordblks + info.hblkhd, info.fordblks)

    def trim(self) -> None:
        if self._trim:
            self._trim(ctypes.c_size_t(0))
