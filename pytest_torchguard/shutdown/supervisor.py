"""Running a child and waiting for its end: passing on signals, reaping orphans, and ending an exit that hangs."""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

from pytest_torchguard.shutdown import linux
from pytest_torchguard.shutdown.cut_short import CutShortReport
from pytest_torchguard.shutdown.exit_hooks import dump_signal
from pytest_torchguard.shutdown.linux import GroupSignalDetector, InheritedSignals
from pytest_torchguard.shutdown.mailbox import MAILBOX_VARIABLE, ExitManifest, Mailbox, Outcome
from pytest_torchguard.shutdown.stacks import cleans_up_shared_memory
from pytest_torchguard.shutdown.stalls import StallWatch

_TICK = 0.05
_ASK_TO_STOP = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


class Supervisor:
    def __init__(self, inherited: InheritedSignals) -> None:
        self._inherited = inherited
        #: Whether someone has asked the run to stop since pytest finished. Until then, that is pytest's to decide.
        self.asked_to_stop = False

    def spawn(
        self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str] = {}, *, silent: bool = False
    ) -> int:
        """A silent child reads nothing, and writes to the mailbox's file `output`."""
        if pid := linux.fork(self._inherited):
            return pid
        try:
            if silent:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(mailbox.open_to_append("output"), 1)
                os.dup2(1, 2)
            os.execvpe(command[0], list(command), {**os.environ, **env, MAILBOX_VARIABLE: mailbox.path})
        finally:
            os._exit(127)

    def wait(
        self,
        pid: int,
        mailbox: Mailbox,
        detector: GroupSignalDetector | None = None,
        cut_short: CutShortReport | None = None,
    ) -> Outcome:
        """Wait for pytest or a worker. With a `detector`, signals sent to this process alone are passed on."""
        exiting, stalls, from_outside = _Exit(pid, mailbox), StallWatch(pid, mailbox), set()
        status = None
        while status is None:
            status = _reap(pid)
            for received in _signals(_TICK if status is None else 0):
                number, by_tests = received.si_signo, _sent_by_tests(received, pid)  # at once: the sender may end
                pass_on = status is None and detector is not None and not detector.also_got(number)
                if not by_tests:
                    from_outside.add(number)
                    self.asked_to_stop |= mailbox.has("manifest") and _asks_to_stop(number)
                    if cut_short and number == signal.SIGTERM:
                        cut_short.sigterm_came(reached_pytest=not pass_on)
                if pass_on:
                    os.kill(pid, number)
            exiting.show_stderr()
            if status is None:
                exiting.end_if_hung()
                stalls.poll()
                if cut_short:
                    cut_short.poll()
        return exiting.outcome(status, interrupted=self.asked_to_stop or -status in from_outside)

    def wait_for_replay(self, pid: int, mailbox: Mailbox, limit: float) -> Outcome:
        """Kill the replay if its tests take more than `limit` seconds, or if the user asks us to stop."""
        exiting, deadline, from_outside = _Exit(pid, mailbox), time.monotonic() + limit, set()
        status, out_of_time = None, False
        while status is None:
            status = _reap(pid)
            for received in _signals(_TICK if status is None else 0):
                if not _sent_by_tests(received, pid):
                    from_outside.add(received.si_signo)
                    self.asked_to_stop |= _asks_to_stop(received.si_signo)
            if status is None:
                exiting.end_if_hung()
                out_of_time |= time.monotonic() > deadline and not exiting.has_begun
                if out_of_time or self.asked_to_stop:
                    stop_trees([pid], reap=False)
        outcome = exiting.outcome(status, interrupted=self.asked_to_stop or -status in from_outside)
        outcome.out_of_time = out_of_time
        return outcome


class _Exit:
    """Follows a child from the moment that its interpreter begins to exit."""

    def __init__(self, pid: int, mailbox: Mailbox) -> None:
        self._pid = pid
        self._mailbox = mailbox
        self._began: float | None = None
        self._manifest: ExitManifest | None = None
        self._hung = False
        self._bytes_shown = 0

    @property
    def has_begun(self) -> bool:
        return self._mailbox.has("stderr")

    def end_if_hung(self) -> None:
        if self._began is None or self._manifest is None:
            if self.has_begun:
                self._began, self._manifest = time.monotonic(), self._mailbox.last("manifest")
        elif time.monotonic() > self._began + self._manifest.timeout and not self._hung:
            self._hung = True
            os.kill(self._pid, dump_signal())
            wait_for_dump(self._mailbox.file("stacks"))
            stop_trees([self._pid], reap=False)

    def show_stderr(self) -> None:
        with contextlib.suppress(OSError), open(self._mailbox.file("stderr"), "rb") as file:
            file.seek(self._bytes_shown)
            self._bytes_shown += os.write(2, data) if (data := file.read()) else 0

    def outcome(self, status: int, interrupted: bool) -> Outcome:
        mailbox = self._mailbox
        return Outcome(
            status=status,
            manifest=self._manifest or mailbox.last("manifest"),
            seconds=0 if self._began is None else time.monotonic() - self._began,
            hung=self._hung,
            interrupted=interrupted,
            recorded=self.has_begun,
            stderr=mailbox.text("stderr"),
            stacks=mailbox.text("stacks"),
            errors=mailbox.ignored_errors(),
        )


def _reap(pid: int) -> int | None:
    """Reap every orphan that has ended, and return the child's status if it has."""
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == pid:
            return os.waitstatus_to_exitcode(status)
        if not ended:
            return None


def _signals(seconds: float) -> Iterator[signal.struct_siginfo]:
    """Wait for a signal, and yield all that are pending. SIGCHLD only ends the wait."""
    while received := linux.next_signal(linux.AWAITED, seconds):
        seconds = 0
        if received.si_signo != signal.SIGCHLD:
            yield received


def _sent_by_tests(received: signal.struct_siginfo, child: int) -> bool:
    return received.si_pid == child or linux.is_descendant(received.si_pid)


def _asks_to_stop(number: int) -> bool:
    """A signal that the launcher ignores does not, such as SIGHUP under nohup."""
    return number in _ASK_TO_STOP and signal.getsignal(number) != signal.SIG_IGN


def wait_for_dump(path: str) -> None:
    """Wait until the file stops growing, for a second at most: late in its exit, Python can't dump stacks."""
    size = 0
    for _ in range(20):
        time.sleep(_TICK)
        before, size = size, os.path.getsize(path)
        if size and size == before:
            return


def watch_worker(parent: str, *command: str) -> NoReturn:
    """Run an xdist worker and post how it ended. The run's own watcher judges that."""
    mailbox, supervisor = Mailbox.create(Mailbox(parent)), Supervisor(linux.become_parent())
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
            if not cleans_up_shared_memory(process.cmdline()):  # those end by themselves, once the others are gone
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
