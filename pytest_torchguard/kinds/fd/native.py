"""What is known of the descriptors that native code opens, which pass through no patched call."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator

from pytest_torchguard.heap.handles import ANY_NATIVE_OBJECT, native_handle
from pytest_torchguard.heap.walk import Walk, reached
from pytest_torchguard.kinds.fd.descriptor import Descriptor
from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.unmocked import file_identity, unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation, OwnerScope, Tracked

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


class FixtureObjects:
    """A fixture's store or client may open files and sockets long after its set-up, and we can't see inside it.

    But if a fixture has gained such an object, and a descriptor is new too, the one most likely holds the other.
    """

    def __init__(self) -> None:
        self._known: dict[OwnerScope, set[Hashable]] = {}

    def note(self, fixture: OwnerScope) -> None:
        self._known = {scope: objects for scope, objects in self._known.items() if scope.open}
        self._known[fixture] = _native_objects(fixture)

    def owners(self, left: list[Descriptor], fixtures: list[OwnerScope]) -> dict[Tracked, OwnerScope]:
        # Of two fixtures the later wins, since it may have been given the other's folder.
        return {item: fixture for fixture in fixtures for item in self._opened_by(fixture, left)}

    def _opened_by(self, fixture: OwnerScope, left: list[Descriptor]) -> list[Descriptor]:
        files = [item for item in fixture.tracked if isinstance(item, Descriptor) and item.native_path]
        own_files = tuple(item.native_path for item in files)  # `runs.db` accounts for `runs.db.wal`
        # SQLite's files, whose holder we know, say nothing about the others in their folder.
        own_folders = {os.path.dirname(item.native_path) for item in files if item.call and not item.call.holder}
        named = reached(fixture.roots(), {name for item in left for name in _file_and_folders(item)})
        opened = [
            item
            for item in left
            if item.native_path.startswith(own_files)
            or os.path.dirname(item.native_path) in own_folders
            or ("name", item.native_path) in named
        ]
        if _native_objects(fixture) - self._known.get(fixture, set()):
            # If it knows the folder of some, the others are from an object of the test's own.
            opened += [item for item in left if not named.isdisjoint(_file_and_folders(item))] or left
        return opened


def _native_objects(fixture: OwnerScope) -> set[Hashable]:
    return {native_handle(item) for _, item in Walk({ANY_NATIVE_OBJECT}).matches(fixture.roots())}


def _file_and_folders(item: Descriptor) -> Iterator[tuple[str, str]]:
    path = item.native_path
    while path != os.path.dirname(path):
        yield "name", path
        path = os.path.dirname(path)
