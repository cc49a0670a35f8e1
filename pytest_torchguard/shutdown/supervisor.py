"""Running a child and waiting for its end: passing on signals, reaping orphans, and ending an exit that hangs."""

import ast
import contextlib
import math
import os
import resource
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from pytest_torchguard.shutdown.exit_hooks import dump_signal
from pytest_torchguard.shutdown.linux import AWAITED, GroupSignalDetector, become_parent, fork
from pytest_torchguard.shutdown.mailbox import MAILBOX_VARIABLE, IgnoredError, Mailbox, Outcome
from pytest_torchguard.tracking.singletons import is_singleton

_TICK = 0.05


class Supervisor:
    def __init__(self, mask: list[int]) -> None:
        """`mask` is what `become_parent` returned."""
        self._mask = mask
        #: The last signal that asked us to stop.
        self.stop_signal: int | None = None

    def spawn(
        self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str] = {}, *, silent: bool = False
    ) -> int:
        if pid := fork(self._mask):
            return pid
        try:
            for stream in (0, 1, 2) if silent else ():
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.execvpe(command[0], list(command), {**os.environ, **env, MAILBOX_VARIABLE: mailbox.path})
        finally:
            os._exit(127)

    def wait(
        self, pid: int, mailbox: Mailbox, detector: GroupSignalDetector | None = None, limit: float | None = None
    ) -> Outcome:
        """Wait for a child's end, ending it if its exit hangs or it runs past `limit` seconds.

        With a `detector`, signals sent to this process alone are passed on. Only a replay has a `limit`. Its
        stderr is not shown, and any signal ends it.
        """
        outcome, deadline, relay = Outcome(0), time.monotonic() + (limit or math.inf), limit is None
        began: float | None = None
        relayed = 0
        while (status := self._reap(pid)) is None:
            received = signal.sigtimedwait(AWAITED, _TICK)
            if received and received.si_signo != signal.SIGCHLD:
                self.stop_signal = received.si_signo
                outcome.interrupted = outcome.interrupted or os.path.exists(mailbox.file("manifest"))
                if detector and not detector.also_got(received.si_signo):
                    os.kill(pid, received.si_signo)
                if not relay:
                    deadline = 0
            now = time.monotonic()
            if began is None and os.path.exists(mailbox.file("stderr")):
                began, outcome.manifest = now, mailbox.last("manifest")
            if began is not None:
                outcome.seconds = now - began
                relayed += self._relay(mailbox, relayed) if relay else 0
            if outcome.manifest and outcome.seconds > outcome.manifest.timeout and not outcome.hung:
                outcome.hung = True
                os.kill(pid, dump_signal())
                _wait_for_dump(mailbox.file("stacks"))
                stop_trees([pid], reap=False)
            elif began is None and now > deadline:
                outcome.interrupted = True
                stop_trees([pid], reap=False)
        if relay:
            self._relay(mailbox, relayed)
        outcome.status, outcome.manifest = status, outcome.manifest or mailbox.last("manifest")
        outcome.stderr, outcome.stacks = mailbox.text("stderr"), mailbox.text("stacks")
        outcome.errors = [IgnoredError(*ast.literal_eval(line)) for line in mailbox.text("errors").splitlines()]
        return outcome

    def _reap(self, pid: int) -> int | None:
        """Reap every orphan that has ended, and return the child's status if it has."""
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == pid:
                return os.waitstatus_to_exitcode(status)
            if not ended:
                return None

    def _relay(self, mailbox: Mailbox, offset: int) -> int:
        with contextlib.suppress(OSError), open(mailbox.file("stderr"), "rb") as file:
            file.seek(offset)
            return os.write(2, data) if (data := file.read()) else 0
        return 0


def _wait_for_dump(path: str) -> None:
    """Wait until the file stops growing, for a second at most: late in its exit, Python can't dump stacks."""
    size = 0
    for _ in range(20):
        time.sleep(_TICK)
        before, size = size, os.path.getsize(path)
        if size and size == before:
            return


def watch_worker(parent: str, *command: str) -> NoReturn:
    """Run an xdist worker and post how it ended. The run's own watcher judges that."""
    mailbox, supervisor = Mailbox.create(Mailbox(parent)), Supervisor(become_parent())
    pid = supervisor.spawn(command, mailbox)
    for pipe_to_controller in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe_to_controller)
    outcome = supervisor.wait(pid, mailbox)
    with contextlib.suppress(OSError):
        mailbox.post("outcome", outcome)
    end_as(outcome.status)


def stop_trees(pids: Iterable[int], *, reap: bool) -> None:
    """Kill these children of ours and all below them. psutil checks each start time first."""
    import psutil  # late: it is large, and a clean run never needs it

    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    killed = []
    for process in processes:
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
