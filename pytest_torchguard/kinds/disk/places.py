"""What sort of folder a path is in. It works on the text alone, because tests fake the file system."""

import enum
import functools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from pytest_torchguard.system.unmocked import unmocked

_USUAL_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm") if sys.platform != "win32" else ()
_FOLDERS_REMEMBERED = 256
_CACHES = (".cache", ".pytest_cache")


class Place(enum.Enum):
    TEMPORARY = enum.auto()
    WORKING = enum.auto()
    #: pytest's own temporary folders, and caches, whose files are meant to stay.
    MANAGED = enum.auto()
    OTHER = enum.auto()


def absolute(path: object) -> str:
    """Empty if it is not a path."""
    if not isinstance(path, str | bytes | PurePath):  # another kind of path would run the user's `__fspath__` again
        return ""
    text = os.fsdecode(path)
    try:
        return os.path.normpath(text if os.path.isabs(text) else os.path.join(unmocked.getcwd(), text))
    except OSError:  # the working folder has been removed
        return ""


def and_parents(path: str) -> Iterator[str]:
    """The path, then each folder that it is in, the innermost first."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


class Places:
    def __init__(self, project: str, managed: Iterable[str]) -> None:
        # Not tempfile.gettempdir(), which would fix the answer before a conftest has set TMPDIR.
        temporary = [tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), *_USUAL_TEMPORARY]
        folders: dict[Place, Iterable[str | None]] = {
            Place.TEMPORARY: temporary,
            Place.WORKING: [project, os.curdir],
            Place.MANAGED: managed,
        }
        self._roots = {
            spelling: place
            for place, paths in folders.items()
            for path in filter(None, paths)
            for spelling in (absolute(path), os.path.realpath(path))
        }
        self._of_folder = functools.lru_cache(_FOLDERS_REMEMBERED)(self._look_up)

    def of(self, path: str) -> Place:
        return self._of_folder(os.path.dirname(path))

    def _look_up(self, path: str) -> Place:
        """The innermost folder decides, since a project may lie in /tmp and have its own TMPDIR."""
        for folder in and_parents(path):
            if place := self._roots.get(folder):
                return place
            name = os.path.basename(folder)
            if name in _CACHES or name.startswith("pytest-of-"):
                return Place.MANAGED
        return Place.OTHER
