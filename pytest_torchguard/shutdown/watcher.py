"""The watcher: the parent that sees how an interpreter dies, which it can't report itself."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from typing import NoReturn

from pytest_torchguard.shutdown.records import Folder
from pytest_torchguard.shutdown.supervision import Supervisor, end_as

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def _launcher(function: str) -> list[str]:
    # In place of the current folder, whose files might shadow the standard library's.
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), {_PACKAGE_PARENT!r}]; "
    return [sys.executable, "-c", f"{code}from {__name__} import {function}; {function}(*sys.argv[1:])"]


def watch_this_run() -> Folder:
    """Become the watcher. The run goes on in a child, in which alone this returns, or starts anew."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    # A fork is quickest, but it loses threads, and a child can't use CUDA once torch has started it.
    if "torch" in sys.modules or len(os.listdir("/proc/self/task")) > 1:
        os.execv(sys.executable, [*_launcher("watch_command"), sys.executable, *sys.orig_argv[1:]])
    folder, supervisor = Folder.create(), Supervisor()
    if pid := supervisor.fork():
        _watch(supervisor, pid, folder)
    return folder


def watch_command(*command: str) -> NoReturn:
    folder, supervisor = Folder.create(), Supervisor()
    _watch(supervisor, supervisor.spawn(command, folder), folder)


def _watch(supervisor: Supervisor, pid: int, folder: Folder) -> NoReturn:
    status = 3  # pytest's "internal error", should even the waiting fail
    try:
        from pytest_torchguard.shutdown.verdict import conclude  # while the child starts up

        outcome = supervisor.wait(pid, folder, in_front=True)
        status = outcome.status
        status = conclude(supervisor, folder, outcome)
    except Exception as error:
        print(f"torchguard: switched off exit after a fault: {error!r}", file=sys.stderr, flush=True)
        brief = folder.last("brief")
        status = status or int(bool(brief and brief.settings.strict))
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
        end_as(status)


def worker_command(folder: Folder) -> list[str]:
    """What to put before an xdist worker's interpreter, to have it watched."""
    return [*_launcher("watch_worker"), folder.path]


def watch_worker(parent: str, *command: str) -> NoReturn:
    """Only record the outcome. The run's own watcher judges them all."""
    folder, supervisor = Folder.create(Folder(parent)), Supervisor()
    pid = supervisor.spawn(command, folder)
    for pipe_to_controller in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe_to_controller)
    outcome = supervisor.wait(pid, folder)
    with contextlib.suppress(OSError):
        folder.post("outcome", outcome)
    end_as(outcome.status)
