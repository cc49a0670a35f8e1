"""The Linux calls that the watcher needs. This module imports little, because the watcher loads it first."""

import contextlib
import ctypes
import os
import select
import signal
from collections.abc import Collection

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SECONDS_TO_ARRIVE = 0.05
_BYTES_IN_SIGSET = 128
# Job control must stop the watcher too, and Python ignores the last two. Windows imports this module, hence names.
_LEFT_ALONE = "SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGCONT", "SIGPIPE", "SIGXFSZ"
#: The watcher blocks these signals and waits for them. It passes on all but SIGCHLD.
AWAITED = {number for number in signal.valid_signals() if getattr(number, "name", "") not in _LEFT_ALONE}


class InheritedSignals:
    """The signal settings that the watcher changes for itself, as the launcher had left them."""

    def __init__(self, blocked: list[int], ignores_sigchld: bool) -> None:
        self.blocked = blocked
        self.ignores_sigchld = ignores_sigchld

    def restore(self) -> None:
        if self.ignores_sigchld:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def next_signal(numbers: Collection[int], seconds: float) -> "signal.struct_siginfo | None":
    """Like `signal.sigtimedwait`, which makes a signal up if Ctrl-Z has stopped the process until after its time."""
    libc, mask = ctypes.CDLL(None), ctypes.create_string_buffer(_BYTES_IN_SIGSET)
    for number in numbers:
        libc.sigaddset(mask, int(number))
    fd = libc.signalfd(-1, mask, os.O_CLOEXEC)
    try:
        pending = select.poll()
        pending.register(fd, select.POLLIN)
        pending.poll(seconds * 1000)
    finally:
        os.close(fd)
    return signal.sigtimedwait(numbers, 0)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def become_parent() -> InheritedSignals:
    """Adopt orphans and block `AWAITED`, both of which last through an exec."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if ignores_sigchld := signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the kernel would discard the child's exit status
    return InheritedSignals(list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED))), ignores_sigchld)


def stop_being_parent(inherited: InheritedSignals) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 0)
    inherited.restore()


def fork(inherited: InheritedSignals) -> int:
    """Like `os.fork`, but the child gets the launcher's signal settings, and is killed when its parent ends."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent ended before the call above
        os._exit(1)
    inherited.restore()
    return 0


def child_pids() -> set[int]:
    with open(f"/proc/self/task/{os.getpid()}/children") as file:
        return set(map(int, file.read().split()))


def _status(pid: int | str) -> dict[str, str]:
    with open(f"/proc/{pid}/status", errors="replace") as file:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}


def is_descendant(pid: int) -> bool:
    with contextlib.suppress(OSError):
        while pid := int(_status(pid)["PPid"]):
            if pid == os.getpid():
                return True
    return False


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return not _status(pid)["State"].startswith("Z")
    return False


def has_default_action(number: int) -> bool:
    """Unlike `signal.getsignal`, this also knows of the handlers that native code has set."""
    status = _status("self")
    return not (int(status["SigCgt"], 16) | int(status["SigIgn"], 16)) & 1 << number - 1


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
                    os.write(answers, b"y" if next_signal(set(question), _SECONDS_TO_ARRIVE) else b"n")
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
