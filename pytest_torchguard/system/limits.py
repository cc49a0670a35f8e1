"""The limits that leaks run into."""

import os
import sys

#: Fixed in the C runtime.
WINDOWS_DESCRIPTOR_LIMIT = 8192


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return WINDOWS_DESCRIPTOR_LIMIT
    return os.sysconf("SC_OPEN_MAX")


def shared_memory_capacity() -> int | None:
    if sys.platform != "linux":
        return None
    try:
        volume = os.statvfs("/dev/shm")
    except OSError:
        return None
    return volume.f_blocks * volume.f_frsize
