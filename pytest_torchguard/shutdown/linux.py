"""The Linux calls that the watcher needs. This module imports little, because the watcher loads it first."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SECONDS_TO_ARRIVE = 0.05
_AWAITED_NAMES = "SIGCHLD", "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGABRT", "SIGUSR1", "SIGUSR2"
#: The watcher blocks these and waits for them. They are found by name, because Windows imports this module too.
AWAITED = [number for number in signal.Signals if number.name in _AWAITED_NAMES]


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def become_parent() -> list[int]:
    """Adopt orphans and block `AWAITED`, both of which last through an exec. Returns the former signal mask."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)))


def fork(mask: Iterable[int]) -> int:
    """Like `os.fork`, but the child gets this signal mask, and is killed when its parent ends."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent ended before the call above
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return 0


def child_pids() -> set[int]:
    with open(f"/proc/self/task/{os.getpid()}/children") as file:
        return set(map(int, file.read().split()))


def thread_count() -> int:
    """Native threads count too."""
    return len(os.listdir("/proc/self/task"))


class GroupSignalDetector:
    """Tells a signal to the whole process group, such as Ctrl-C, from `kill PID`, which the watcher must pass on.

    It is an idle child in the same group, so it gets only the first sort. Create it with the signals blocked.
    """

    def __init__(self) -> None:
        (questions, self._ask), (self._answer, answers) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for fd in self._ask, self._answer:
                    os.close(fd)
                while question := os.read(questions, 1):
                    os.write(answers, b"y" if signal.sigtimedwait(question, _SECONDS_TO_ARRIVE) else b"n")
            finally:
                os._exit(0)
        for fd in questions, answers:
            os.close(fd)

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            os.write(self._ask, bytes([number]))
            return os.read(self._answer, 1) == b"y"
        return False

    def stop(self) -> None:
        for fd in self._ask, self._answer:
            os.close(fd)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
