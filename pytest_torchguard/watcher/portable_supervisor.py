"""Supervising on every system but Linux, by `subprocess` and signal handlers. Nobody adopts orphans there."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_torchguard.model import ProcessEnd
from pytest_torchguard.system.log import MAILBOX_VARIABLE, Mailbox
from pytest_torchguard.watcher.supervisor import ASK_TO_STOP, Received, Supervisor

if sys.platform == "win32":
    from pytest_torchguard.watcher.windows import Child
else:
    from pytest_torchguard.watcher.posix import Child

#: Others than those that ask a run to stop, such as `timeout --signal=ABRT` sends to get pytest's stacks.
_PASSED_ON = {each for each in signal.Signals if each.name in ("SIGABRT", "SIGALRM", "SIGUSR1", "SIGUSR2")}


class PortableSupervisor(Supervisor):
    #: There is one at a time.
    _child: Child

    def __init__(self) -> None:
        self._received: collections.deque[Received] = collections.deque()

    def spawn(self, command: Sequence[str], mailbox: Mailbox) -> int:
        pid = self._start(command, mailbox, {}, apart=False)
        for number in ASK_TO_STOP | _PASSED_ON:  # not sooner: if the start fails, this process may run the tests itself
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)
        return pid

    def _handle(self, number: int, frame: object) -> None:
        # The system does not tell who has sent it, so one that a test sends to its own group counts as the user's.
        self._received.append(self._receive(number, by_tests=False))

    def replay(self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str], limit: float) -> ProcessEnd:
        with open(mailbox.file("output"), "ab") as output:
            pid = self._start(command, mailbox, env, apart=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        return self._wait_for_replay(pid, mailbox, limit)

    def _start(self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str], **options: Any) -> int:
        variables = {**os.environ, **env, MAILBOX_VARIABLE: mailbox.path}
        self._child = Child(command, env=variables, close_fds=False, **options)
        return self._child.process.pid

    def _status(self, pid: int) -> int | None:
        if (status := self._child.process.poll()) is not None:
            self._child.finish()
        return status

    def _signals(self, pid: int, seconds: float) -> Iterator[Received]:
        # Those that come during the wait are for the next call. By then it is known whether the child still runs.
        while self._received:
            yield self._received.popleft()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.process.wait(seconds)
