"""What other trackers know about the descriptors that native code opens. The fd tracker takes it from here."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.unmocked import file_identity, unmocked
from pytest_torchguard.tracking.tracked import Creation

__tracebackhide__ = True


@dataclass
class NativeCall:
    #: The handle of the object that keeps what the call has opened, if the caller knows it.
    holder: Hashable = None
    #: Whether it opens a SQLite database, which later opens more files beside the first.
    is_database: bool = False


class NativeDescriptors:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._opened: dict[int, tuple[Creation, NativeCall]] = {}
        self._socket_owner: Creation | None = None
        self._singleton_started = False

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
        self._opened.update((fd, (whose(fd), call)) for fd in candidates if file_identity(fd))

    def take_opened(self) -> dict[int, tuple[Creation, NativeCall]]:
        """The descriptors that were attributed since the last call."""
        opened, self._opened = self._opened, {}
        return opened

    def set_socket_owner(self, creation: Creation | None) -> None:
        """Name a native object, such as a process group, that opens sockets whenever it likes."""
        self._socket_owner = creation

    def socket_owner(self) -> Creation | None:
        return self._socket_owner

    def note_singleton_start(self) -> None:
        """Native code has started a singleton process, so the next unexplained pipes and sockets lead to it."""
        self._singleton_started = True

    def take_singleton_start(self) -> bool:
        started, self._singleton_started = self._singleton_started, False
        return started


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
