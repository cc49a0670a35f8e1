"""Running a child and waiting for its end: passing on signals, reaping orphans, and ending an exit that hangs."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from pytest_torchguard.model import ProcessEnd
from pytest_torchguard.system.log import MAILBOX_VARIABLE, Mailbox
from pytest_torchguard.watcher import linux
from pytest_torchguard.watcher.exiting import ChildExits, Exit, kill_trees
from pytest_torchguard.watcher.linux import GroupSignalDetector, InheritedSignals
from pytest_torchguard.watcher.stalls import StallWatch

if TYPE_CHECKING:
    from pytest_torchguard.watcher.cut_short import CutShortReport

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
                os.dup2(mailbox.log("output").open(), 1)
                os.dup2(1, 2)
            os.execvpe(command[0], list(command), {**os.environ, **env, MAILBOX_VARIABLE: mailbox.path})
        finally:
            os._exit(127)

    def wait(
        self,
        pid: int,
        mailbox: Mailbox,
        detector: GroupSignalDetector | None = None,
        cut_short: Callable[[], CutShortReport] | None = None,
    ) -> ProcessEnd:
        """Wait for pytest or a worker. With a `detector`, signals sent to this process alone are passed on."""
        exiting, stalls, from_outside = Exit(pid, mailbox), StallWatch(pid, mailbox), set()
        children, status = ChildExits(mailbox), None
        while status is None:
            status = _reap(pid)
            for received in _signals(_TICK if status is None else 0):
                number, by_tests = received.si_signo, _sent_by_tests(received, pid)  # at once: the sender may end
                pass_on = status is None and detector is not None and not detector.also_got(number)
                if not by_tests:
                    from_outside.add(number)
                    self.asked_to_stop |= mailbox.has("manifest") and _asks_to_stop(number)
                    if cut_short and number == signal.SIGTERM:
                        cut_short().sigterm_came(reached_pytest=not pass_on)
                if pass_on:
                    os.kill(pid, number)
            exiting.show_stderr()
            if status is None:
                exiting.end_if_hung()
                children.end_those_that_hang()
                stalls.poll()
                if cut_short and signal.SIGTERM in from_outside:
                    cut_short().poll()
        return exiting.end(status, interrupted=self.asked_to_stop or -status in from_outside)

    def replay(self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str], limit: float) -> ProcessEnd:
        """It gets a parent of its own, which adopts only its orphans. Ours may come from before the run."""
        if not (parent := linux.fork(InheritedSignals(list(linux.AWAITED), ignores_sigchld=False))):
            try:
                linux.become_parent()
                mailbox.post(
                    "end", self._wait_for_replay(self.spawn(command, mailbox, env, silent=True), mailbox, limit)
                )
                kill_trees(linux.child_pids())
            finally:
                os._exit(0)
        while (status := _reap(parent)) is None:
            for received in _signals(_TICK):
                if not _sent_by_tests(received, parent) and _asks_to_stop(received.si_signo):
                    self.asked_to_stop = True
                    os.kill(parent, received.si_signo)
        end: ProcessEnd = mailbox.last("end") or ProcessEnd(status)
        return end._replace(interrupted=end.interrupted or self.asked_to_stop)

    def _wait_for_replay(self, pid: int, mailbox: Mailbox, limit: float) -> ProcessEnd:
        """Kill the replay if its tests take more than `limit` seconds, or if the user asks us to stop."""
        exiting, deadline, from_outside = Exit(pid, mailbox), time.monotonic() + limit, set()
        children, status, out_of_time = ChildExits(mailbox), None, False
        while status is None:
            status = _reap(pid)
            for received in _signals(_TICK if status is None else 0):
                if not _sent_by_tests(received, pid):
                    from_outside.add(received.si_signo)
                    self.asked_to_stop |= _asks_to_stop(received.si_signo)
            if status is None:
                exiting.end_if_hung()
                children.end_those_that_hang()
                out_of_time |= time.monotonic() > deadline and not exiting.has_begun
                if out_of_time or self.asked_to_stop:
                    kill_trees([pid])
        return exiting.end(status, self.asked_to_stop or -status in from_outside)._replace(out_of_time=out_of_time)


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


def watch_worker(parent: str, *command: str) -> NoReturn:
    """Run an xdist worker and post how it ended. The run's own watcher judges that."""
    mailbox, supervisor = Mailbox(parent).create_worker(), Supervisor(linux.become_parent())
    pid = supervisor.spawn(command, mailbox)
    for pipe_to_controller in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe_to_controller)
    end = supervisor.wait(pid, mailbox)
    with contextlib.suppress(OSError):
        if end.status < 0 and mailbox.has("unconfigured") and not end.interrupted:
            mailbox.mark("crashed at exit")
        mailbox.post("end", end)
    end_as(end.status)


def end_as(status: int) -> NoReturn:
    """End this process as the child ended, skipping the exit handlers that we inherited."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core worth having is the child's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
