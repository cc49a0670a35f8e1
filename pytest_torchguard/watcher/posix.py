"""A child of the portable watcher on macOS, or on any other POSIX system."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_torchguard.system.files import run_if_killed
from pytest_torchguard.watcher.exiting import kill_trees
from pytest_torchguard.watcher.signals import take_over_signals

_inherited_signals = functools.cache(functools.partial(take_over_signals, to_block=set()))


class Child:
    """It is killed if this process is. With `apart` it has a session of its own, by which its orphans are found."""

    def __init__(self, command: Sequence[str], *, apart: bool, **options: Any) -> None:
        self._apart = apart
        restore_signals = _inherited_signals().restore
        self.process = subprocess.Popen(command, start_new_session=apart, preexec_fn=restore_signals, **options)
        self._while_it_runs = contextlib.ExitStack()
        self._while_it_runs.enter_context(run_if_killed("kill", "-9", str(self.process.pid)))

    def finish(self) -> None:
        """Call it once the process has ended. If it ran apart, what is left in its session is killed."""
        self._while_it_runs.close()
        if self._apart:
            kill_trees(_in_session(self.process.pid))


def _in_session(leader: int) -> Iterator[int]:
    import psutil  # a clean run never needs it

    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                yield pid
