"""A fault inside the plugin switches one check off, and never reaches a test."""

import contextlib
import itertools
import traceback
from collections.abc import Iterator

from pytest_torchguard.model import Fault


class ExplainedFault(Exception):
    """A fault whose message is complete as it stands, because it is not about our own code."""


def came_from_signal_handler(error: BaseException) -> bool:
    """A handler is known by its arguments: a signal's number, and the frame that it has interrupted."""
    if error.__traceback__ is None or error.__traceback__.tb_next is None:
        return False  # the usual case: an OS call has failed
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]  # *args
        if any(value is interrupted for value in values):
            return True
    return False


class IgnoreOSError:
    """`suppress(OSError)` for code that runs inside a test. A signal handler's TimeoutError is an OSError too."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and not came_from_signal_handler(error)


class Faults(dict[str, Fault]):
    """The checks that have been switched off, each with the fault that caused it."""

    def record(self, check: str, error: Exception) -> None:
        if came_from_signal_handler(error):
            return  # a handler, such as torch's for SIGCHLD, raises in whatever code is running
        place = ""
        if frames := list(traceback.walk_tb(error.__traceback__)):
            frame, line = frames[-1]
            place = f" ({frame.f_globals.get('__name__', '')}, line {line})"
        message = str(error) if isinstance(error, ExplainedFault) else f"{type(error).__name__}: {error}{place}"
        self.setdefault(check, Fault(message, "".join(traceback.format_exception(error))))

    @contextlib.contextmanager
    def contained(self, check: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record(check, error)
