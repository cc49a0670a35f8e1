"""What another thread is waiting for. Linux tells the system call that it is in; elsewhere its frame must do."""

import enum
import os
import struct
import sys
import threading
from types import FrameType

from pytest_torchguard.system.unmocked import read_file, unmocked


class Waiting(enum.Enum):
    #: It runs right now, or would if a core were free.
    PROCESSOR = enum.auto()
    #: It will wake by itself in time, or we can't tell.
    NOTHING = enum.auto()
    #: For a lock, a queue, an event or a client, or for a time that is too far off.
    ANOTHER_THREAD = enum.auto()
    #: For data on a pipe or a selector, which a child process may send.
    INPUT = enum.auto()


_SYSTEM_CALLS = {
    "x86_64": {
        0: "read",
        7: "poll",
        23: "select",
        43: "accept",
        202: "futex",
        230: "clock_nanosleep",
        232: "epoll_wait",
        270: "select",
        271: "ppoll",
        281: "epoll_wait",
        288: "accept",
    },
    "aarch64": {
        22: "epoll_wait",
        63: "read",
        72: "select",
        73: "ppoll",
        98: "futex",
        115: "clock_nanosleep",
        202: "accept",
        242: "accept",
    },
}.get(os.uname().machine if sys.platform == "linux" else "", {})
_FOREVER = 0xFFFFFFFF  # -1 milliseconds, as a C int
_FUTEX_WAIT_UNTIL, _FUTEX_PRIVATE, _FUTEX_WALL_CLOCK = 9, 128, 256
_SLEEP_UNTIL = [1, 1]  # CLOCK_MONOTONIC and TIMER_ABSTIME


def waiting_for(thread: threading.Thread, frame: FrameType | None, until: float) -> Waiting:
    """`frame` is its innermost. A timeout that ends after `until`, on the monotonic clock, counts as none."""
    try:
        words = read_file(f"/proc/self/task/{thread.native_id}/syscall").split()
        if words[0] == b"running":
            return Waiting.PROCESSOR
        if name := _SYSTEM_CALLS.get(int(words[0])):
            return _by_system_call(name, [int(word, 16) for word in words[1:]], until)
    except OSError:
        pass
    return Waiting.ANOTHER_THREAD if frame and _waits_in_python(frame) else Waiting.NOTHING


def _by_system_call(name: str, arguments: list[int], until: float) -> Waiting:
    match name:
        case "accept":
            asleep = True
        case "futex":
            has_deadline = arguments[1] & ~(_FUTEX_PRIVATE | _FUTEX_WALL_CLOCK) == _FUTEX_WAIT_UNTIL
            if arguments[1] & _FUTEX_WALL_CLOCK:  # in a Python that was built for an old glibc, as conda's is
                until += unmocked.time() - unmocked.monotonic()
            asleep = not arguments[3] or (has_deadline and _time_at(arguments[3]) > until)
        case "clock_nanosleep":
            asleep = arguments[:2] == _SLEEP_UNTIL and _time_at(arguments[2]) > until
        case _:
            return Waiting.INPUT if _has_no_timeout(name, arguments) else Waiting.NOTHING
    return Waiting.ANOTHER_THREAD if asleep else Waiting.NOTHING


def _has_no_timeout(name: str, arguments: list[int]) -> bool:
    match name:
        case "poll":
            return arguments[2] & _FOREVER == _FOREVER
        case "epoll_wait":
            return arguments[3] & _FOREVER == _FOREVER
        case "ppoll":
            return not arguments[2]
        case "select":
            return not arguments[4]
    return True


def _time_at(address: int) -> float:
    """The `timespec` at this address. Read through /proc, a stale address gives an error and not a crash."""
    memory = unmocked.open("/proc/self/mem", 0)
    try:
        seconds, nanoseconds = struct.unpack("qq", unmocked.pread(memory, 16, address))
    finally:
        unmocked.close(memory)
    return float(seconds + nanoseconds / 1e9)


def _waits_in_python(frame: FrameType) -> bool:
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place == ("threading", "wait"):
        local = frame.f_locals
        waiters = getattr(local.get("self"), "_waiters", ())
        return local.get("timeout") is None and local.get("waiter") in waiters
    return place == ("socket", "accept")
