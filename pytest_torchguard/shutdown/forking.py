"""Starting a child that can't outlive its parent, and whose orphans the parent adopts."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Iterable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
#: The parent waits for these in place of handling them. It passes on all but the first.
AWAITED = (
    signal.SIGCHLD,
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGABRT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def become_parent() -> list[int]:
    """Its effects last through an exec. Returns the signal mask for the children."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)))


def fork(mask: Iterable[int]) -> int:
    parent = os.getpid()
    if pid := os.fork():
        return pid
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return 0
