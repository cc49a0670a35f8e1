"""Being a process's parent without its noticing: signals, orphans, and the clock on its exit."""

from __future__ import annotations

import ast
import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from pytest_torchguard.shutdown.forking import AWAITED, fork
from pytest_torchguard.shutdown.leaving import dump_signal
from pytest_torchguard.shutdown.outcome import IgnoredError, Outcome
from pytest_torchguard.shutdown.records import FOLDER_VARIABLE, Folder
from pytest_torchguard.shutdown.witness import Witness
from pytest_torchguard.trackers.singletons import is_singleton

_TICK = 0.05


class Supervisor:
    def __init__(self, mask: list[int]) -> None:
        """`mask` is what `become_parent` returned."""
        self._mask = mask
        #: The last signal that asked us to stop.
        self.signalled: int | None = None

    def spawn(
        self, command: Sequence[str], folder: Folder, env: Mapping[str, str] = {}, *, silent: bool = False
    ) -> int:
        if pid := fork(self._mask):
            return pid
        try:
            for stream in (0, 1, 2) if silent else ():
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.execvpe(command[0], list(command), {**os.environ, **env, FOLDER_VARIABLE: folder.path})
        finally:
            os._exit(127)

    def wait(
        self, pid: int, folder: Folder, *, witness: Witness | None = None, relay: bool = True, limit: float = 1e9
    ) -> Outcome:
        """Wait for a child's end, ending it if its exit hangs or it runs past `limit` seconds.

        With a `witness`, the user takes us for the child, so signals sent to us alone are passed on.
        """
        outcome, deadline = Outcome(0), time.monotonic() + limit
        began: float | None = None
        relayed = 0
        while (status := self._reap(pid)) is None:
            received = signal.sigtimedwait(AWAITED, _TICK)
            if received and received.si_signo != signal.SIGCHLD:
                self.signalled = received.si_signo
                outcome.disturbed = outcome.disturbed or os.path.exists(folder.file("farewell"))
                if witness and not witness.also_got(received.si_signo):
                    os.kill(pid, received.si_signo)
                if not relay:
                    deadline = 0
            now = time.monotonic()
            if began is None and os.path.exists(folder.file("stderr")):
                began, outcome.farewell = now, folder.last("farewell")
            if began is not None:
                outcome.seconds = now - began
                relayed += self._relay(folder, relayed) if relay else 0
            if outcome.farewell and outcome.seconds > outcome.farewell.timeout and not outcome.hung:
                outcome.hung = True
                os.kill(pid, dump_signal())
                _await_quiet(folder.file("stacks"))
                stop_trees([pid], reap=False)
            elif began is None and now > deadline:
                outcome.disturbed = True
                stop_trees([pid], reap=False)
        if relay:
            self._relay(folder, relayed)
        outcome.status, outcome.farewell = status, outcome.farewell or folder.last("farewell")
        outcome.stderr, outcome.stacks = folder.text("stderr"), folder.text("stacks")
        outcome.errors = [IgnoredError(*ast.literal_eval(line)) for line in folder.text("errors").splitlines()]
        return outcome

    def _reap(self, pid: int) -> int | None:
        """Reap every orphan that has ended, and return the child's status if it has."""
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == pid:
                return os.waitstatus_to_exitcode(status)
            if not ended:
                return None

    def _relay(self, folder: Folder, offset: int) -> int:
        with contextlib.suppress(OSError), open(folder.file("stderr"), "rb") as file:
            file.seek(offset)
            return os.write(2, data) if (data := file.read()) else 0
        return 0


def _await_quiet(path: str) -> None:
    """Wait until the stacks have been dumped. Late in an exit they no longer can be."""
    size = 0
    for _ in range(20):
        time.sleep(_TICK)
        before, size = size, os.path.getsize(path)
        if size and size == before:
            return


def stop_trees(pids: Iterable[int], *, reap: bool) -> None:
    """Kill these children of ours and all below them. psutil checks each start time first."""
    import psutil

    doomed = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            doomed += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    killed = []
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            # The resource tracker and torch_shm_manager clean /dev/shm once the others are gone.
            if not is_singleton(" ".join(process.cmdline())):
                process.kill()
                killed.append(process)
    if reap:
        psutil.wait_procs(killed, timeout=1)


def end_as(status: int) -> NoReturn:
    """End this process as the child ended, skipping the exit handlers that we inherited."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core worth having is the child's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
