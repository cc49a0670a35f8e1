"""What the caller of a check tells it."""

from collections.abc import Callable
from typing import NamedTuple

from pytest_torchguard.model import Rules
from pytest_torchguard.tracking.tracked import Tracked


class RunnerReferences:
    """What the test runner itself still holds of a finished test. Here, nothing; the plugin has pytest's version."""

    def droppable(self) -> list[object]:
        """The objects that `drop` and `drop_instance` would let go of."""
        return []

    def drop(self) -> None:
        """Let go of fixture arguments, tracebacks and captured log records."""

    def permanent(self) -> list[object]:
        """What the runner can't let go of, such as parametrize values."""
        return []

    def instance(self) -> object:
        """The `self` of a plain test class, or None."""

    def drop_instance(self) -> None:
        pass


class CheckOptions(NamedTuple):
    rules: Rules
    #: Seconds to wait for what may still go away by itself.
    grace: float = 2
    runner: RunnerReferences = RunnerReferences()
    #: What counts of a resource that is left. In a process that ends with its test, that is what outlives the process.
    what_counts: Callable[[Tracked], Tracked | None] = lambda item: item
