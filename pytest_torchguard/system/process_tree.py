"""Ending a process together with all that it has started."""

import contextlib
from collections.abc import Callable
from typing import Any

from pytest_torchguard.model import counted
from pytest_torchguard.system.polling import wait_until

#: How long a process gets to end after SIGTERM.
_SECONDS_TO_END = 2.0


class ProcessTree:
    """It goes by parent and child, and not by process group, because ranks often have sessions of their own.

    psutil checks a process's start time before each signal, so a pid that was used again is never hit.
    """

    def __init__(self, pid: int) -> None:
        import psutil  # slow to import, and only clean-up needs it here

        self._psutil = psutil
        self._members: list[Any] = []
        with contextlib.suppress(psutil.NoSuchProcess):
            self._members.append(psutil.Process(pid))
        self._add_descendants()

    def _add_descendants(self) -> None:
        for member in self._running()[:1]:
            with contextlib.suppress(self._psutil.NoSuchProcess):
                self._members += [each for each in member.children(recursive=True) if each not in self._members]

    def _running(self) -> list[Any]:
        running = []
        for member in self._members:
            with contextlib.suppress(self._psutil.NoSuchProcess):
                if member.is_running() and member.status() != self._psutil.STATUS_ZOMBIE:
                    running.append(member)
        return running

    def end(self) -> str:
        """Returns what it took, or nothing if they had all ended."""
        running = self._running()
        if not running:
            return ""
        # SIGTERM first: a process that is killed can hold its device memory for minutes.
        if self._all_end_after(self._psutil.Process.terminate):
            return f"ended {counted(len(running), 'process')} by SIGTERM"
        self._all_end_after(self._psutil.Process.kill)
        return f"ended {counted(len(running), 'process')} by SIGTERM and then SIGKILL"

    def _all_end_after(self, send_signal: Callable[[Any], None]) -> bool:
        self._add_descendants()
        for member in self._running():
            with contextlib.suppress(self._psutil.NoSuchProcess):
                send_signal(member)
        return wait_until(lambda: not self._running(), _SECONDS_TO_END)
