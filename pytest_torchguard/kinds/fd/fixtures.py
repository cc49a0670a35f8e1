"""Which wider fixture a descriptor belongs to, if native code has opened it and no handle leads there."""

import os
from collections.abc import Hashable, Iterator

from pytest_torchguard.heap.handles import ANY_NATIVE_OBJECT, native_handle
from pytest_torchguard.heap.walk import Walk, reached
from pytest_torchguard.kinds.fd.descriptor import Descriptor
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked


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
