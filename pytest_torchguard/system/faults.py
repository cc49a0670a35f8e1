"""A fault inside the plugin switches one check off, and never reaches a test."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class Faults(dict[str, str]):
    """What has been switched off, and why."""

    def record(self, check: str, error: Exception) -> None:
        traceback = error.__traceback__
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        place = ""
        if traceback:
            module = traceback.tb_frame.f_globals.get("__name__", "")
            if module == "torch.utils.data._utils.signal_handling":
                return  # torch's SIGCHLD handler raises in whatever code is running
            place = f" ({module}, line {traceback.tb_lineno})"
        self.setdefault(check, f"{type(error).__name__}: {error}{place}")

    @contextlib.contextmanager
    def contained(self, check: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record(check, error)
