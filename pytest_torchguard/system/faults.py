"""A fault inside the plugin switches one check off, and never reaches a test.

A signal handler of the user's, or torch's for SIGCHLD, raises in whatever code is running. That is no fault.
"""

import contextlib
import itertools
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pytest_torchguard.masking import masked
from pytest_torchguard.model import Fault

T = TypeVar("T")
_MOST_ATTEMPTS = 1000


class ExplainedFault(Exception):
    """A fault whose message is complete as it stands, because it is not about our own code."""


def came_from_signal_handler(error: BaseException) -> bool:
    """A handler is known by its last argument, the frame that it has interrupted, or else by being installed."""
    if error.__traceback__ is None or error.__traceback__.tb_next is None:
        return False  # the usual case: an OS call has failed
    installed = [getattr(signal.getsignal(number), "__code__", None) for number in range(1, signal.NSIG)]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]  # *args
        if any(value is interrupted for value in values) or any(code is frame.f_code for code in installed):
            return True
    return False


class IgnoreOSError:
    """`suppress(OSError)`, but not for a signal handler's TimeoutError, which is an OSError too."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and not came_from_signal_handler(error)


class Faults(dict[str, Fault]):
    """The checks that have been switched off, each with the fault that caused it."""

    #: A signal handler raises these in order to end the run, so they are always passed on.
    ends_the_run: tuple[type[BaseException], ...] = (KeyboardInterrupt, SystemExit)
    _outlasted: tuple[type[BaseException], ...] = (Exception,)

    def record(self, check: str, error: Exception) -> None:
        place = ""
        if frames := list(traceback.walk_tb(error.__traceback__)):
            frame, line = frames[-1]
            place = f" ({frame.f_globals.get('__name__', '')}, line {line})"
        message = str(error) if isinstance(error, ExplainedFault) else f"{type(error).__name__}: {error}{place}"
        self.setdefault(check, Fault(masked(message), masked("".join(traceback.format_exception(error)))))

    @contextlib.contextmanager
    def contained(self, check: str) -> Iterator[None]:
        """For work that can't be done twice. Any error ends it, and switches the check off."""
        try:
            yield
        except Exception as error:
            self.record(check, error)

    def attempt(self, check: str, default: T, call: Callable[..., T], *args: Any) -> T:
        """Returns `default` if the check is off, or if the call has a fault. After a handler's error it calls again."""
        attempts = 0
        while check not in self:
            try:
                return call(*args)
            except BaseException as error:
                if not came_from_signal_handler(error):
                    if not isinstance(error, Exception) or (isinstance(error, RecursionError) and not self._outlasted):
                        raise
                    self.record(check, error)
                elif isinstance(error, self.ends_the_run) or not isinstance(error, self._outlasted):
                    raise
                elif (attempts := attempts + 1) == _MOST_ATTEMPTS:
                    self.record(check, ExplainedFault(f"a signal handler kept raising {type(error).__name__}"))
        return default

    @contextlib.contextmanager
    def outlasting(self, *errors: type[BaseException]) -> Iterator[None]:
        """Choose the handlers' errors after which `attempt` goes on. Inside a test, none: they are the test's."""
        before, self._outlasted = self._outlasted, errors
        try:
            yield
        finally:
            self._outlasted = before
