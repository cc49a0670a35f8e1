"""A fault inside the plugin switches one check off, and never reaches a test."""

import contextlib
import traceback
from collections.abc import Iterator

from pytest_torchguard.model import Fault


class ExplainedFault(Exception):
    """A fault whose message is complete as it stands, because it is not about our own code."""


class Faults(dict[str, Fault]):
    """The checks that have been switched off, each with the fault that caused it."""

    def record(self, check: str, error: Exception) -> None:
        place = ""
        if frames := list(traceback.walk_tb(error.__traceback__)):
            frame, line = frames[-1]
            module = frame.f_globals.get("__name__", "")
            if module == "torch.utils.data._utils.signal_handling":
                return  # torch's SIGCHLD handler raises in whatever code is running
            place = f" ({module}, line {line})"
        message = str(error) if isinstance(error, ExplainedFault) else f"{type(error).__name__}: {error}{place}"
        self.setdefault(check, Fault(message, "".join(traceback.format_exception(error))))

    @contextlib.contextmanager
    def contained(self, check: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record(check, error)
