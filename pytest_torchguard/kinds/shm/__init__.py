"""Shared tensors, named segments and semaphores, and anonymous shared mappings.

Only this process's own calls count. A listing of /dev/shm would show other xdist workers' files, and nothing
tells an anonymous mapping of native code from an allocator's.
"""

import functools
import importlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.heap.handles import native_handle
from pytest_torchguard.kinds.fd.native import NativeCalls
from pytest_torchguard.model import in_bytes
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call, unpatched
from pytest_torchguard.system.unmocked import Identity, exists, file_identity, unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Explanation, Failure
from pytest_torchguard.tracking.globs import name_glob
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import CompositeType, Creation, Description, PartType, Tracked

if sys.platform == "win32":
    from pytest_torchguard.kinds.shm.windows import MappedFile, patch_shared_memory

__tracebackhide__ = True

_MAY_BE_OLDER = "it was opened without O_EXCL, so another process may have made it"


class Shared(Tracked):
    kind = "shm"
    part_type = PartType.MEMORY


class SharedObject(Shared):
    def __init__(
        self, creation: Creation, description: Description, alive: Callable[[], bool], *handles: Hashable
    ) -> None:
        self._description = description
        self._alive = alive
        self._handles = handles
        self.creation = creation

    def alive(self) -> bool:
        return self._alive()

    def describe(self) -> Description:
        return self._description

    def handles(self) -> Iterable[Hashable]:
        return self._handles


class Segment(Shared):
    """A named one, which outlives its process. It can be pickled."""

    def __init__(self, path: str, identity: Identity | None, creation: Creation, *, is_ours: bool) -> None:
        """`is_ours` is whether the call that opened it has surely created it."""
        self._path = path
        #: Another process may make a segment under the same name, once this one is gone. Only Linux tells them apart.
        self._identity = identity
        self._is_ours = is_ours
        #: Whether this process has unlinked it.
        self.unlinked = False
        self.creation = creation

    def alive(self) -> bool:
        if self.unlinked:
            return False
        # pytest's process may not have the module yet, if a child has made the segment.
        shm_open = unpatched(importlib.import_module("_posixshmem").shm_open)
        try:
            fd = shm_open(self._path, os.O_RDONLY)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        identity = file_identity(fd)
        unmocked.close(fd)
        return identity == self._identity

    def describe(self) -> Description:
        name = self._path.lstrip("/")
        glob = "psm_*" if name.startswith("psm_") else name_glob(name)
        description = Description(name, "shared_memory", "shared memory segment", "not unlinked", name, name_glob=glob)
        return description._replace(note_reason="" if self._is_ours else _MAY_BE_OLDER)

    def handles(self) -> Iterable[Hashable]:
        return ("name", self._path.lstrip("/")), ("name", self._path)

    def after_exit(self) -> Tracked:
        return self

    def release(self) -> str:
        """Its mappings stay, because an array may still point into one."""
        composite = self.creation.composite
        if composite and (block := composite.ref()) is not None:
            block.unlink()
            return "unlinked the segment"
        sys.modules["_posixshmem"].shm_unlink(self._path)
        if composite and (tracker := sys.modules.get("multiprocessing.resource_tracker")):
            tracker.register(self._path, "shared_memory")  # it complains if it is asked to forget an unknown name
            tracker.unregister(self._path, "shared_memory")  # or else it would warn at exit
        return "unlinked the segment"


class SharedTensor(Shared):
    """One is made for each batch from a worker, so its constructor must be cheap."""

    def __init__(self, creation: Creation, storage: Any) -> None:
        self._ref = sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(storage)
        self._size: int = storage.nbytes()
        self._address: int = storage._cdata
        self.creation = creation
        creation.composite = None  # a tensor outlives the queue or loader that it came through

    def alive(self) -> bool:
        return not self._ref.expired()

    def describe(self) -> Description:
        return Description(
            "tensor", "shared_tensor", "shared tensor", "still alive", size=self._size, name_glob="tensor"
        )

    def counted_as(self) -> None:
        return None

    def handles(self) -> Iterable[Hashable]:
        return [("storage", self._address)]


class SharedMemory(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._made: list[Tracked] = []
        self._prune_at = 1024
        self._live: list[Tracked] = []
        self._patch_mmap()
        context.imports.when_loaded("shm", "_posixshmem", self._patch_segments)
        context.imports.when_loaded("shm", "multiprocessing.synchronize", self._patch_semaphores)
        context.imports.when_loaded("shm", "torch", self._patch_torch)
        if sys.platform == "win32":
            patch = functools.partial(patch_shared_memory, context, self._add)
            for package in MULTIPROCESSING:
                context.imports.when_loaded("shm", f"{package}.shared_memory", patch)

    def _add(self, shared: Tracked) -> None:
        self._made.append(shared)
        if len(self._made) >= self._prune_at:  # an epoch can receive millions of batches
            count = len(self._made)
            self._made[:count] = [made for made in self._made[:count] if made.alive()]
            self._prune_at = 2 * len(self._made) + 1024

    def level(self) -> int:
        self._live = [shared for shared in self._live if shared.alive()]
        return len(self._live)

    def poll(self) -> Iterable[Tracked]:
        if not self._made:
            return ()
        made, self._made = self._made, []
        made = [shared for shared in made if shared.alive()]
        self._live += made
        if made and len(self._live) > self._prune_at:
            self._prune_at = 2 * self.level() + 1024
        return made

    def _patch_torch(self, torch: Any) -> None:
        storage_type, patches = torch.UntypedStorage, self.context.patches

        def wrap_share(share: Call) -> Call:
            def wrapper(storage: Any, *args: Any, **kwargs: Any) -> Any:
                was_shared = storage.is_shared()
                result = share(storage, *args, **kwargs)
                if not was_shared:
                    patches.notify("shm", self._shared_in_place, storage)
                return result

            return wrapper

        # Sharing, collating in a worker and receiving all end in one of these
        # (pytorch torch/storage.py, torch/multiprocessing/reductions.py).
        for strategy in "fd", "filename":
            patches.wrap(storage_type, f"_share_{strategy}_cpu_", wrap_share)
            for name in f"_new_shared_{strategy}_cpu", f"_new_using_{strategy}_cpu":
                patches.after("shm", storage_type, name, self._record_storage)

    def _shared_in_place(self, storage: Any) -> None:
        # Spawning a worker shares the tensors of its dataset, which stay their maker's.
        if not self.context.ages.is_from_an_import(storage):
            self._record_storage(storage)

    def _record_storage(self, storage: Any, *args: object) -> None:
        self._add(SharedTensor(self.context.creation(), storage))

    def _patch_segments(self, posixshmem: Any) -> None:
        latest: weakref.WeakValueDictionary[str, Segment] = weakref.WeakValueDictionary()

        def unlinked(result: None, path: str) -> None:
            if segment := latest.pop(path.lstrip("/"), None):
                segment.unlinked = True

        def opened(fd: int, path: str, flags: int, mode: int = 0) -> None:
            if flags & os.O_CREAT:
                segment = Segment(path, file_identity(fd), self.context.creation(), is_ours=bool(flags & os.O_EXCL))
                latest[path.lstrip("/")] = segment
                self._add(segment)

        # SharedMemory looks them up in this module at each call (cpython Lib/multiprocessing/shared_memory.py).
        self.context.patches.after("shm", posixshmem, "shm_open", opened)
        self.context.patches.after("shm", posixshmem, "shm_unlink", unlinked)

    def _patch_semaphores(self, synchronize: Any) -> None:
        def made(result: None, lock: Any, *args: object, **kwargs: object) -> None:
            # Under fork the name is unlinked at once. Otherwise it goes when the object does.
            if name := lock._semlock.name:
                ref, name = weakref.ref(lock), name.lstrip("/")
                description = Description(name, "semaphore", "named semaphore", "still alive", name, name_glob="mp-*")
                self._add(SharedObject(self.context.creation(), description, lambda: ref() is not None, id(lock)))

        # Every Lock, Event and Queue has one, which names `_semlock` (cpython Lib/multiprocessing/synchronize.py).
        self.context.patches.after("shm", synchronize.SemLock, "__init__", made)

    def _patch_mmap(self) -> None:
        context, original = self.context, mmap.mmap.__mro__[-2]  # a fork has its parent's subclass in its place

        class PassesForMmap(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return type.__instancecheck__(original if cls is Mmap else cls, instance)

            def __subclasscheck__(cls, subclass: type) -> bool:
                return type.__subclasscheck__(original if cls is Mmap else cls, subclass)

        # A C type can't be patched, so this class takes its place. It makes instances of the original, whose
        # `__new__` does all the work (cpython Modules/mmapmodule.c).
        class Mmap(original, metaclass=PassesForMmap):  # type: ignore[misc,valid-type]
            __doc__ = original.__doc__

            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                made = original if cls is Mmap else cls
                fd = args[0] if args else kwargs.get("fileno")
                if fd != -1:
                    # It duplicates `fileno`.
                    with context.shared(NativeCalls).attributing(lambda fd: context.creation()) as call:
                        mapping = original.__new__(made, *args, **kwargs)
                        call.holder = native_handle(mapping)
                    if kwargs.get("trackfd", True):
                        context.patches.notify("shm", record_file, mapping, fd)
                    return mapping
                mapping = original.__new__(made, *args, **kwargs)
                context.patches.notify("shm", record, mapping, *args, **kwargs)
                return mapping

        def record_file(mapping: mmap.mmap, fd: int) -> None:
            if sys.platform == "win32":  # elsewhere the mapping keeps a descriptor
                self._add(MappedFile(mapping, context.system.target(fd), context.creation()))

        def record(mapping: mmap.mmap, *args: Any, **kwargs: Any) -> None:
            creation = context.creation()
            if creation.composite and creation.composite.type is _BLOCK:
                return  # on Windows a SharedMemory is such a mapping, and is tracked as a whole
            flags = args[2] if len(args) > 2 else kwargs.get("flags", 0)
            private = isinstance(flags, int) and flags & getattr(mmap, "MAP_PRIVATE", 0)
            if not private and kwargs.get("access") != mmap.ACCESS_COPY:
                ref = weakref.ref(mapping)
                description = Description(
                    "anonymous", "mapping", "shared mapping", "still open", size=len(mapping), name_glob="anonymous"
                )
                self._add(SharedObject(creation, description, lambda: not getattr(ref(), "closed", True), id(mapping)))

        for name in "__name__", "__qualname__", "__module__":
            setattr(Mmap, name, getattr(original, name))
        context.patches.set(mmap, "mmap", Mmap)


def _explain_no_shared_memory(failure: Failure) -> Iterator[str]:
    volume = os.statvfs("/dev/shm") if sys.platform == "linux" and exists("/dev/shm") else None
    limit = f": /dev/shm holds {in_bytes(volume.f_blocks * volume.f_frsize)}" if volume else ""
    yield f"Shared memory ran out{limit}. In Docker, raise --shm-size."
    yield from failure.biggest_owners(("shm",), "shared object", by_size=True)


_UNLINK = "Call block.close(), and block.unlink() where it was created."
_BLOCK = CompositeType("shared_memory", "SharedMemory", _UNLINK, ("multiprocess*.shared_memory:__init__",))
_NO_SPACE = r"(?i)bus error|(shared memory|/torch_|/psm_|/dev/shm).*No space left|unable to write to file </torch_"

KIND = Kind(
    "shm",
    SharedMemory,
    uses=("thread", "dataloader"),
    timeline_title="Shared objects",
    kept_on_self="warn",
    advice={
        "shared_tensor": "Drop the tensors, or keep tensor.clone(). A batch from a worker lives in shared memory.",
        "shared_memory": _UNLINK,
        "shared_file": "Call close() on what opened it. If it is a tensor sent to a queue, receive it.",
        "semaphore": "Drop the Lock, Event, Queue or Semaphore. Its name goes with the object.",
        "mapping": "Use `with mmap(...) as mapping:`, or call mapping.close().",
        "unread_batch": "Run the iterator to its end, or use the file_descriptor sharing strategy.",
    },
    composites=(_BLOCK,),
    explanations=(Explanation(_NO_SPACE, _explain_no_shared_memory),),
)
