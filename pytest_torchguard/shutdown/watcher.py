"""The watcher: the parent that sees how an interpreter dies, which it can't report itself."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from typing import NoReturn

from pytest_torchguard.shutdown.forking import become_parent
from pytest_torchguard.shutdown.records import Folder
from pytest_torchguard.shutdown.supervision import Supervisor, end_as
from pytest_torchguard.shutdown.witness import Witness


def watch_command(*command: str) -> NoReturn:
    folder, mask = Folder.create(), become_parent()
    watch(Supervisor(mask).spawn(command, folder), folder.path, mask, Witness())


def watch(pid: int, path: str, mask: list[int], witness: Witness) -> NoReturn:
    folder, supervisor = Folder(path), Supervisor(mask)
    status = 3  # pytest's "internal error", should even the waiting fail
    try:
        from pytest_torchguard.shutdown.verdict import conclude  # while the child starts up

        outcome = supervisor.wait(pid, folder, witness=witness)
        status = outcome.status
        witness.dismiss()
        status = conclude(supervisor, folder, outcome)
    except Exception as error:
        print(f"torchguard: switched off exit after a fault: {error!r}", file=sys.stderr, flush=True)
        brief = folder.last("brief")
        status = status or int(bool(brief and brief.settings.strict))
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
        end_as(status)


def watch_worker(parent: str, *command: str) -> NoReturn:
    """Only record the outcome. The run's own watcher judges them all."""
    folder, supervisor = Folder.create(Folder(parent)), Supervisor(become_parent())
    pid = supervisor.spawn(command, folder)
    for pipe_to_controller in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe_to_controller)
    outcome = supervisor.wait(pid, folder)
    with contextlib.suppress(OSError):
        folder.post("outcome", outcome)
    end_as(outcome.status)
