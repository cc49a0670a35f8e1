"""Telling a signal to the whole process group, such as Ctrl-C, from `kill PID`.

The watcher passes on only the second sort. The tests have had the first already.
"""

import contextlib
import os
import signal

_SECONDS_TO_ARRIVE = 0.05


class Witness:
    """An idle member of the group. Start it with the signals blocked."""

    def __init__(self) -> None:
        (questions, self._ask), (self._answer, answers) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                for fd in self._ask, self._answer:
                    os.close(fd)
                while question := os.read(questions, 1):
                    os.write(answers, b"y" if signal.sigtimedwait(question, _SECONDS_TO_ARRIVE) else b"n")
            finally:
                os._exit(0)
        for fd in questions, answers:
            os.close(fd)

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            os.write(self._ask, bytes([number]))
            return os.read(self._answer, 1) == b"y"
        return False

    def dismiss(self) -> None:
        for fd in self._ask, self._answer:
            os.close(fd)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
