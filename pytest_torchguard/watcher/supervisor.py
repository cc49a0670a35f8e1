"""Running a child and waiting for its end: passing on signals, and ending an exit that hangs.

`linux_supervisor.py` and `portable_supervisor.py` add what differs between the systems.
"""

from __future__ import annotations

import abc
import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from pytest_torchguard.model import ProcessEnd
from pytest_torchguard.system.exits import is_crash
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.watcher.exiting import ChildExits, Exit, kill_trees
from pytest_torchguard.watcher.signals import GroupSignalDetector
from pytest_torchguard.watcher.stalls import StallWatch

if TYPE_CHECKING:
    from pytest_torchguard.watcher.cut_short import CutShortReport

TICK = 0.05
ASK_TO_STOP = {each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")}


class Received(NamedTuple):
    """A signal to the watcher."""

    number: int
    by_tests: bool


class Supervisor(abc.ABC):
    #: Whether someone has asked the run to stop since pytest finished. Until then, that is pytest's to decide.
    asked_to_stop = False
    #: Whether someone has asked that at any time.
    was_interrupted = False
    _pytests_mailbox: Mailbox | None = None
    _pytest_has_ended = False

    @abc.abstractmethod
    def spawn(self, command: Sequence[str], mailbox: Mailbox) -> int:
        """The child inherits all that this process has inherited, and is killed if this process is."""

    @abc.abstractmethod
    def replay(self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str], limit: float) -> ProcessEnd:
        """The `Runner` of `replay/replayer.py`."""

    @abc.abstractmethod
    def _status(self, pid: int) -> int | None:
        """None while the child runs."""

    @abc.abstractmethod
    def _signals(self, pid: int, seconds: float) -> Iterator[Received]:
        """Wait at most this long, and less if the child ends. Yield the signals that have come."""

    def _receive(self, number: int, *, by_tests: bool) -> Received:
        """Call it as soon as the signal has come."""
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # by the launcher, as SIGHUP is under nohup
        if number in ASK_TO_STOP and self._pytests_mailbox and not (by_tests or is_ignored):
            self.was_interrupted = True
            self.asked_to_stop |= self._pytest_has_ended or self._pytests_mailbox.has("manifest")
        return Received(number, by_tests)

    def wait(
        self,
        pid: int,
        mailbox: Mailbox,
        detector: GroupSignalDetector | None = None,
        cut_short: Callable[[], CutShortReport] | None = None,
    ) -> ProcessEnd:
        """Wait for pytest or a worker. With a `detector`, signals sent to this process alone are passed on."""
        self._pytests_mailbox = mailbox
        exiting, stalls, from_outside = Exit(pid, mailbox), StallWatch(pid, mailbox), set()
        children, status = ChildExits(mailbox), None
        while status is None:
            status = self._status(pid)
            for number, by_tests in self._signals(pid, TICK if status is None else 0):
                pass_on = status is None and detector is not None and not detector.also_got(number)
                if not by_tests:
                    from_outside.add(number)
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
        self._pytest_has_ended = True
        return exiting.end(status, interrupted=self.asked_to_stop or -status in from_outside)

    def _wait_for_replay(self, pid: int, mailbox: Mailbox, limit: float) -> ProcessEnd:
        """Kill the replay if its tests take more than `limit` seconds, if one hangs, or if the user asks us to stop."""
        exiting, deadline, from_outside = Exit(pid, mailbox), time.monotonic() + limit, set[int]()
        children, status, out_of_time, hung = ChildExits(mailbox), None, False, False
        progress, patience = mailbox.log("tests"), mailbox.last("request").patience or math.inf
        progress_due = time.monotonic() + patience
        while status is None:
            status = self._status(pid)
            signals = self._signals(pid, TICK if status is None else 0)
            from_outside.update(number for number, by_tests in signals if not by_tests)
            if status is None:
                exiting.end_if_hung()
                children.end_those_that_hang()
                progress_due = time.monotonic() + patience if progress.unread() else progress_due
                out_of_time |= time.monotonic() > deadline and not exiting.has_begun
                hung |= time.monotonic() > progress_due and not exiting.has_begun
                if out_of_time or hung or self.asked_to_stop:
                    kill_trees([pid])
        end = exiting.end(status, self.asked_to_stop or -status in from_outside)
        return end._replace(out_of_time=out_of_time, hung=end.hung or hung)


def watch_worker(supervisor: Supervisor, parent: str, *command: str) -> NoReturn:
    """Run an xdist worker and post how it ended. The run's own watcher judges that."""
    mailbox = Mailbox(parent).create_worker()
    pid = supervisor.spawn(command, mailbox)
    for pipe_to_controller in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe_to_controller)
    end = supervisor.wait(pid, mailbox)
    with contextlib.suppress(OSError):
        if is_crash(end.status) and mailbox.has("unconfigured") and not end.interrupted:
            mailbox.mark("crashed at exit")
        mailbox.post("end", end)
    end_as(end.status)


def end_as(status: int) -> NoReturn:
    """End this process as the child ended, skipping the exit handlers that we inherited."""
    if sys.platform == "win32":
        os._exit(status - (status >> 31 << 32))  # it takes the 32 bits as a signed number
    if status < 0:
        import resource  # Windows has none

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core worth having is the child's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
