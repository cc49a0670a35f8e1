"""How a watched process ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_torchguard.shutdown.records import Farewell


class IgnoredError(NamedTuple):
    at_exit_callback: bool
    type: str
    message: str
    callback_id: int
    #: The traceback, outermost first: file, line, function and the id of its `self`.
    frames: tuple[tuple[str, int, str, int], ...]


@dataclass
class Outcome:
    #: Negative for a signal.
    status: int
    farewell: Farewell | None = None
    seconds: float = 0
    hung: bool = False
    #: Whether someone signalled it during its exit, which then says nothing about the tests.
    disturbed: bool = False
    stderr: str = ""
    stacks: str = ""
    errors: list[IgnoredError] = field(default_factory=list)
