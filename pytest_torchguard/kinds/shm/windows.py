"""SharedMemory blocks and mapped files, which on Windows have no descriptor and no file in /dev/shm.

The shm tracker reports them, with the verdicts that the same test gets on Linux.
"""

import mmap
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.globs import name_glob, path_glob
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Creation, Description, PartType, Tracked

__tracebackhide__ = True


class MappedFile(Tracked):
    """A mapping keeps a handle to its file, as it keeps a descriptor elsewhere."""

    kind = "fd"
    part_type = PartType.DESCRIPTOR

    def __init__(self, mapping: mmap.mmap, path: str, creation: Creation) -> None:
        self._mapping = weakref.ref(mapping)
        self._path = path
        self.creation = creation

    def alive(self) -> bool:
        return not getattr(self._mapping(), "closed", True)

    def describe(self) -> Description:
        return Description(self._path, "descriptor", "file", "still open", self._path, name_glob=path_glob(self._path))

    def handles(self) -> Iterable[Hashable]:
        return [id(self._mapping())] if self.alive() else []


class Segment(Tracked):
    kind = "shm"
    part_type = PartType.MEMORY

    def __init__(self, context: TrackerContext, block: Any, needs_unlink: bool) -> None:
        self._context = context
        self._block = weakref.ref(block)
        self._mapping = weakref.ref(block.buf.obj)
        self._name: str = block.name
        self.needs_unlink = needs_unlink
        self.creation = context.creation()

    def _is_open(self) -> bool:
        return not getattr(self._mapping(), "closed", True)

    def alive(self) -> bool:
        return self.needs_unlink or self._is_open()

    def describe(self) -> Description:
        name = self._name
        glob = "wnsm_*" if name.startswith("wnsm_") else name_glob(name)
        description = Description(name, "shared_memory", "shared memory segment", "still open", name, name_glob=glob)
        if self._is_open():
            return description
        details = (("elsewhere", "Windows frees a closed segment, but Linux and macOS keep it until unlink()"),)
        note_reason = "another process may have called unlink()" if self._others_could_unlink() else ""
        return description._replace(state="not unlinked", details=details, note_reason=note_reason)

    def _others_could_unlink(self) -> bool:
        started_any = any(item.part_type is PartType.PROCESS for item in self.creation.scope.tracked)
        return started_any or bool(self._context.system.children())

    def handles(self) -> Iterable[Hashable]:
        yield "name", self._name
        if (block := self._block()) is not None:
            yield id(block)

    def release(self) -> str:
        if self._is_open():
            raise NotReleased("Windows frees it only when it is closed, and an array may still point into it")
        self.needs_unlink = False
        return "Windows had freed it already"


def patch_shared_memory(context: TrackerContext, add: Callable[[Tracked], None], module: Any) -> None:
    created: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()

    def opened(result: None, block: Any, name: object = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        segment = Segment(context, block, needs_unlink=create)
        if create:
            created[block.name] = segment
        add(segment)

    def unlinked(result: None, block: Any) -> None:
        if segment := created.pop(block.name, None):
            segment.needs_unlink = False

    # The first maps a named block, and the second does nothing (cpython Lib/multiprocessing/shared_memory.py).
    context.patches.after("shm", module.SharedMemory, "__init__", opened)
    context.patches.after("shm", module.SharedMemory, "unlink", unlinked)
