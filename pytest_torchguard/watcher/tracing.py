"""Reading another process's Python frames with pystack.

This runs in the watcher itself, because Linux usually lets only an ancestor trace a process.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_torchguard.system.source_files import RawFrame

if TYPE_CHECKING:
    from pystack.types import PyFrame

#: Innermost frame first.
Stack = tuple[RawFrame, ...]

_ATTEMPTS = 3
_MOST_BYTES = 512 << 20


class Unreadable(Exception):
    """The argument says why."""


def read_stacks(pid: int) -> list[Stack]:
    """The stack of each thread, with the main thread's first."""
    stacks = [
        tuple((frame.code.filename, frame.code.location.lineno, frame.code.scope) for frame in reversed(frames))
        for frames in _read_threads(pid, arguments=False)
    ]
    if not stacks:
        raise Unreadable("it runs no Python code")
    return stacks


def rank_argument(pid: int) -> str | None:
    """The rank that a multiprocessing child's target was called with."""
    with contextlib.suppress(Unreadable, IndexError):
        for caller, target in itertools.pairwise(_read_threads(pid, arguments=True)[0]):
            if caller.code.scope == "run":  # of `Process`
                by_torch = target.code.filename.endswith("/torch/multiprocessing/spawn.py")
                return target.arguments.get("i" if by_torch else "rank")
    return None


def _read_threads(pid: int, *, arguments: bool) -> list[list[PyFrame]]:
    """Outermost frame first."""
    if sys.platform != "linux":
        raise Unreadable("only on Linux can another process be read")
    try:
        from pystack.engine import get_process_threads
    except ImportError:
        raise Unreadable("pystack is not installed: pip install pystack") from None
    logging.disable()  # pystack logs what it then raises
    for _ in range(_ATTEMPTS):
        try:
            # Stopping the process would break off some of its system calls. A read may fail while it runs, though.
            with _memory_limit():
                threads = list(get_process_threads(pid, stop_process=False, locals=arguments))
        except Exception as error:
            problem = str(error).partition("\n")[0]
        else:
            return [_since_the_fork(list(each.frames)) for each in sorted(threads, key=lambda each: each.tid != pid)]
    raise Unreadable(_why_forbidden(pid) or f"pystack can't read it: {problem}")


@contextlib.contextmanager
def _memory_limit() -> Iterator[None]:
    """An object that is freed while pystack reads it can seem to be of any size, and pystack allocates that much.

    pystack 1.7 can't read a free-threaded Python within this limit.
    """
    import resource  # Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _MOST_BYTES if soft == resource.RLIM_INFINITY else min(soft, _MOST_BYTES)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _since_the_fork(frames: list[PyFrame]) -> list[PyFrame]:
    """A forked child's stack begins with the frames that its parent had at the fork."""
    starts = [index for index, frame in enumerate(frames) if frame.code.scope == "_bootstrap"]
    return frames[starts[-1] + 1 :] if starts else frames


def _why_forbidden(pid: int) -> str:
    try:
        open(f"/proc/{pid}/mem", "rb").close()  # this takes the same right as tracing does
    except PermissionError:
        return "there is no right to trace it. See /proc/sys/kernel/yama/ptrace_scope, or add CAP_SYS_PTRACE"
    except OSError:
        return "it has ended"
    return ""
