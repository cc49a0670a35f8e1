"""Putting a watcher in front of this process or of a worker. The tests' process loads no more of it than this."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import NoReturn

from pytest_torchguard.shutdown.forking import become_parent, fork
from pytest_torchguard.shutdown.records import Folder

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def _python(statement: str) -> list[str]:
    """A command for an interpreter that can import what this one can, and runs no `.pth` file."""
    # The standard library comes first, because the project's files might shadow it.
    paths = [str(path) for path in (_PACKAGE_PARENT, *sys.path)]
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), *{paths!a}]; {statement}"
    flags = {"-S": True, "-E": sys.flags.ignore_environment, "-B": sys.dont_write_bytecode}
    return [sys.executable, *(flag for flag, wanted in flags.items() if wanted), "-c", code]


def _calling(function: str) -> list[str]:
    return _python(f"from {__package__}.watcher import {function}; {function}(*sys.argv[1:])")


def worker_command(folder: Folder) -> list[str]:
    """What to put before an xdist worker's interpreter, to have it watched."""
    return [*_calling("watch_worker"), folder.path]


def watch_this_run() -> Folder:
    """Become the watcher. The run goes on in a child, in which alone this returns, or starts anew."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    # A fork is quickest, but it loses threads, and a child can't use CUDA once torch has started it.
    if "torch" in sys.modules or len(os.listdir("/proc/self/task")) > 1:
        os.execv(sys.executable, [*_calling("watch_command"), sys.executable, *sys.orig_argv[1:]])
    folder, mask = Folder.create(), become_parent()
    try:
        pid = fork(mask)
    except OSError:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.rmdir(folder.path)
        raise
    if pid:
        _become_watcher(pid, folder, mask)
    return folder


def _become_watcher(pid: int, folder: Folder, mask: list[int]) -> NoReturn:
    # A new interpreter lets go of pytest's pages, which the child would otherwise copy one by one.
    # The witness comes before the slow imports, because it knows of no signal that is older than itself.
    statement = (
        f"from {__package__}.witness import Witness; witness = Witness(); "
        f"from {__package__}.watcher import watch; watch({pid}, {folder.path!a}, {mask}, witness)"
    )
    with contextlib.suppress(OSError):
        os.execv(sys.executable, _python(statement))

    from pytest_torchguard.shutdown.watcher import watch
    from pytest_torchguard.shutdown.witness import Witness

    watch(pid, folder.path, mask, Witness())
