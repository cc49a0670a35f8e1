"""Shared tensors, named segments and semaphores, and anonymous shared mappings.

Only this process's own calls count. A listing of /dev/shm would show other xdist workers' files.
"""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from pytest_torchguard.system.patching import Call, unpatched
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Facts, Rank, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True


class Shared(Suspect):
    kind = "shm"
    rank = Rank.MEMORY

    def may_end(self, threads_at_work: bool) -> bool:
        return threads_at_work


class SharedObject(Shared):
    def __init__(self, birth: Birth, facts: Facts, alive: Callable[[], bool], *handles: Hashable) -> None:
        self._facts = facts
        self._alive = alive
        self._handles = handles
        self.birth = birth

    def alive(self) -> bool:
        return self._alive()

    def describe(self) -> Facts:
        return self._facts

    def handles(self) -> Iterable[Hashable]:
        return self._handles


class SharedTensor(Shared):
    """One is made for each batch from a worker, so it holds little until it is asked."""

    def __init__(self, birth: Birth, storage: Any) -> None:
        self._ref = sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(storage)
        self._size: int = storage.nbytes()
        self._address: int = storage._cdata
        self.birth = birth
        birth.whole = None  # a tensor outlives the queue or loader that it came through

    def alive(self) -> bool:
        return not self._ref.expired()

    def describe(self) -> Facts:
        return Facts("tensor", "shared_tensor", "shared tensor", "still alive", size=self._size)

    def handles(self) -> Iterable[Hashable]:
        return [("storage", self._address)]


class SharedMemory:
    kinds: tuple[str, ...] = ("shm",)

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._made: list[Shared] = []
        self._prune_at = 1024
        self._live: list[Shared] = []
        scene.gauges["shm"] = self._count
        self._patch_mmap()
        scene.imports.when_loaded("shm", "_posixshmem", self._patch_segments)
        scene.imports.when_loaded("shm", "multiprocessing.synchronize", self._patch_semaphores)
        scene.imports.when_loaded("shm", "torch", self._patch_torch)

    def _add(self, shared: Shared) -> None:
        self._made.append(shared)
        if len(self._made) >= self._prune_at:  # an epoch can receive millions of batches
            count = len(self._made)
            self._made[:count] = [made for made in self._made[:count] if made.alive()]
            self._prune_at = 2 * len(self._made) + 1024

    def _count(self) -> int:
        self._live = [shared for shared in self._live if shared.alive()]
        return len(self._live)

    def poll(self) -> Iterable[Suspect]:
        if not self._made:
            return ()
        made, self._made = self._made, []
        made = [shared for shared in made if shared.alive()]
        self._live += made
        if made and len(self._live) > self._prune_at:
            self._prune_at = 2 * self._count() + 1024
        return made

    def _patch_torch(self, torch: Any) -> None:
        storage_type, patches = torch.UntypedStorage, self._scene.patches

        def wrap_share(share: Call) -> Call:
            def wrapper(storage: Any, *args: Any, **kwargs: Any) -> Any:
                was_shared = storage.is_shared()
                result = share(storage, *args, **kwargs)
                if not was_shared:
                    patches.notify("shm", self._record_storage, storage)
                return result

            return wrapper

        for strategy in "fd", "filename":
            patches.wrap(storage_type, f"_share_{strategy}_cpu_", wrap_share)
            for name in f"_new_shared_{strategy}_cpu", f"_new_using_{strategy}_cpu":
                patches.after("shm", storage_type, name, self._record_storage)

    def _record_storage(self, storage: Any, *args: object) -> None:
        self._add(SharedTensor(self._scene.birth(), storage))

    def _patch_segments(self, posixshmem: Any) -> None:
        shm_open = unpatched(posixshmem.shm_open)

        def linked(name: str) -> bool:
            try:
                unmocked.close(shm_open(name, os.O_RDONLY))
            except OSError as error:
                return not isinstance(error, FileNotFoundError)
            return True

        def opened(fd: int, path: str, flags: int, mode: int = 0) -> None:
            if flags & os.O_CREAT:
                name = path.lstrip("/")
                facts = Facts(name, "shared_memory", "shared memory segment", "not unlinked", name)
                handles = ("name", name), ("name", path)
                self._add(SharedObject(self._scene.birth(), facts, lambda: linked(path), *handles))

        self._scene.patches.after("shm", posixshmem, "shm_open", opened)

    def _patch_semaphores(self, synchronize: Any) -> None:
        def made(result: None, lock: Any, *args: object, **kwargs: object) -> None:
            # Under fork the name is unlinked at once. Otherwise it goes when the object does.
            if name := lock._semlock.name:
                ref, name = weakref.ref(lock), name.lstrip("/")
                facts = Facts(name, "semaphore", "named semaphore", "still alive", name)
                self._add(SharedObject(self._scene.birth(), facts, lambda: ref() is not None, id(lock)))

        self._scene.patches.after("shm", synchronize.SemLock, "__init__", made)

    def _patch_mmap(self) -> None:
        scene, original = self._scene, mmap.mmap

        class PassesForMmap(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return type.__instancecheck__(original if cls is Mmap else cls, instance)

            def __subclasscheck__(cls, subclass: type) -> bool:
                return type.__subclasscheck__(original if cls is Mmap else cls, subclass)

        # A C type can't be patched. This one makes instances of the original, and passes for it.
        class Mmap(original, metaclass=PassesForMmap):  # type: ignore[misc,valid-type]
            __doc__ = original.__doc__

            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                made = original if cls is Mmap else cls
                if (args[0] if args else kwargs.get("fileno")) != -1:
                    with scene.attributing_descriptors(lambda fd: scene.birth()):  # it keeps a duplicate
                        return original.__new__(made, *args, **kwargs)
                mapping = original.__new__(made, *args, **kwargs)
                scene.patches.notify("shm", record, mapping, *args, **kwargs)
                return mapping

        def record(mapping: mmap.mmap, *args: Any, **kwargs: Any) -> None:
            flags = args[2] if len(args) > 2 else kwargs.get("flags", 0)
            private = isinstance(flags, int) and flags & getattr(mmap, "MAP_PRIVATE", 0)
            if not private and kwargs.get("access") != mmap.ACCESS_COPY:
                ref = weakref.ref(mapping)
                facts = Facts("anonymous", "mapping", "shared mapping", "still open", size=len(mapping))
                self._add(SharedObject(scene.birth(), facts, lambda: not getattr(ref(), "closed", True), id(mapping)))

        Mmap.__name__ = Mmap.__qualname__ = Mmap.__module__ = "mmap"
        scene.patches.set(mmap, "mmap", Mmap)
