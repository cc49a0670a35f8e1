"""The limits that leaks run into."""

import os


def descriptor_limit() -> int:
    return os.sysconf("SC_OPEN_MAX")


def shared_memory_capacity() -> int | None:
    try:
        volume = os.statvfs("/dev/shm")
    except OSError:
        return None
    return volume.f_blocks * volume.f_frsize
