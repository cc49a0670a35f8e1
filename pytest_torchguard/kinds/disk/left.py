"""The files and folders that an owner may leave."""

import contextlib
import os
import stat
from collections.abc import Hashable, Iterable

from pytest_torchguard.kinds.disk.places import absolute, and_parents
from pytest_torchguard.system.unmocked import exists, unmocked
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

_WHY_A_NOTE = "it may be meant to stay"


def is_folder(path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISDIR(unmocked.lstat(path).st_mode)
    return False


def is_empty_file(path: str) -> bool:
    with contextlib.suppress(OSError):
        status = unmocked.lstat(path)
        return stat.S_ISREG(status.st_mode) and status.st_size == 0
    return False


def _size(path: str, *, with_contents: bool = False) -> int:
    """The bytes that a file takes, or a folder's files do. Links are not followed."""
    total, paths = 0, [path]
    while paths:
        with contextlib.suppress(OSError):
            status = unmocked.lstat(path := paths.pop())
            if stat.S_ISREG(status.st_mode):
                total += status.st_size
            elif stat.S_ISDIR(status.st_mode) and with_contents:
                paths += [os.path.join(path, name) for name in unmocked.listdir(path)]
    return total


class OnDisk(Tracked):
    kind = "disk"

    def __init__(self, path: str, creation: Creation) -> None:
        #: Absolute. It follows a rename, and is empty once the file has moved out of our sight.
        self.path = path
        self.creation = creation

    @property
    def name(self) -> str:
        """With forward slashes, so that a rule reads the same on every system."""
        return self.path.replace(os.sep, "/")

    def alive(self) -> bool:
        return exists(self.path)

    def weight(self) -> int:
        return _size(self.path)

    def handles(self) -> Iterable[Hashable]:
        return [("name", self.path)]  # whoever has the path can remove it


class Checkpoint(OnDisk):
    """One in the working folder."""

    least_total = 0

    def __init__(self, path: str, creation: Creation) -> None:
        super().__init__(path, creation)
        #: The current folder when it was saved. By the time of the check it may have been deleted.
        self._here = os.path.join(absolute(os.curdir), "")

    def handles(self) -> Iterable[Hashable]:
        here = self._here
        inside = [path for path in and_parents(self.path) if path.startswith(here)]
        return [("name", name) for path in (self.path, *inside) for name in (path, path.removeprefix(here))]

    def describe(self) -> Description:
        label = self.path.removeprefix(self._here)
        state = "left in the working folder"
        return Description(
            self.name,
            "checkpoint_left",
            "checkpoint",
            state,
            label,
            size=self.weight(),
            note_reason=_WHY_A_NOTE,
            action="saved",
        )


class Temporary(OnDisk):
    """A temporary file."""

    noun = "temporary file"

    def __init__(self, path: str, creation: Creation, threshold: int) -> None:
        super().__init__(path, creation)
        self.least_total = threshold + 1

    def describe(self) -> Description:
        size = self.weight()
        return Description(self.name, "temporary", self.noun, "left", self.path, size=size, note_reason=_WHY_A_NOTE)


class PrivateFolder(Temporary):
    """One from `mkdtemp`. No other worker knows its name, so all that is in it counts."""

    noun = "temporary folder"

    def weight(self) -> int:
        return _size(self.path, with_contents=True)
