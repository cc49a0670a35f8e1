"""What other trackers see of the files that this process writes. The disk tracker listens here."""

from collections.abc import Callable
from typing import Any

from pytest_torchguard.system.patching import Patches

__tracebackhide__ = True


class Writes:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._listener: Callable[[Any, bool], None] | None = None
        #: The absolute paths of which the listener need not hear again. A test may open one log a million times.
        self.settled: set[str] = set()

    def listen(self, listener: Callable[[Any, bool], None]) -> None:
        """Call `listener(path, is_checkpoint)` as each file is begun."""
        self._listener = listener

    def begin(self, path: object, *, is_checkpoint: bool = False) -> None:
        """`path` has just been opened for writing. It is as the caller gave it, and so may be a descriptor."""
        if self._listener and (is_checkpoint or type(path) is not str or path not in self.settled):
            self._patches.notify("disk", self._listener, path, is_checkpoint)
