"""What is known of the descriptors that native code opens, which pass through no patched call."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator

from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.unmocked import file_identity, unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation

__tracebackhide__ = True


class NativeCall:
    #: The handle of the object that keeps what the call has opened, if the caller knows it.
    holder: Hashable = None
    #: Whether it opens a SQLite database, which later opens more files beside the first.
    is_database: bool = False


class NativeCalls:
    """Other trackers tell the fd tracker what they know through this."""

    def __init__(self, context: TrackerContext) -> None:
        self._patches = context.patches
        #: The descriptors that were attributed since the last poll.
        self.opened: dict[int, tuple[Creation, NativeCall]] = {}
        #: That of a native object, such as a process group, that opens sockets whenever it likes.
        self.socket_owner: Creation | None = None
        #: Whether native code has started a singleton process, to which the next unexplained pipes and sockets lead.
        self.singleton_started = False

    @contextlib.contextmanager
    def attributing(self, whose: Callable[[int], Creation], most: int = 1) -> Iterator[NativeCall]:
        """Around a native call that keeps up to `most` descriptors open. `whose(fd)` gives the creation of each."""
        # A new descriptor gets the lowest free number, so there is no need to list those that are open.
        candidates = self._patches.notify("fd", _lowest_free_numbers, most) or ()
        call = NativeCall()
        try:
            yield call
        finally:
            self._patches.notify("fd", self._attribute, candidates, whose, call)

    def _attribute(self, candidates: list[int], whose: Callable[[int], Creation], call: NativeCall) -> None:
        self.opened.update((fd, (whose(fd), call)) for fd in candidates if file_identity(fd))


def _lowest_free_numbers(count: int) -> list[int]:
    numbers: list[int] = []
    try:
        with IgnoreOSError():  # fewer are free
            while len(numbers) < count:
                numbers.append(unmocked.open(os.devnull, os.O_RDONLY))
    finally:
        for fd in numbers:
            unmocked.close(fd)
    return numbers
