"""File descriptors: files, sockets and pipes."""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import selectors
import socket
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType
from typing import Any

from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.system.real import file_identity, real
from pytest_torchguard.system.sockets import socket_address
from pytest_torchguard.trackers.base import Facts, Rank, Suspect
from pytest_torchguard.trackers.births import Birth, Tenure
from pytest_torchguard.trackers.scene import Scene
from pytest_torchguard.trackers.singletons import is_singleton

__tracebackhide__ = True

Identity = tuple[int, int]
_STREAMS = frozenset((io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO))
_UNNAMED = ("pipe:", "anon_inode:")


class OpenDescriptor(Suspect):
    rank = Rank.DESCRIPTOR

    def __init__(self, tracker: Descriptors, fd: int, birth: Birth, doubt: str = "") -> None:
        self._tracker = tracker
        self._fd = fd
        self._identity = tracker.known[fd]
        self._doubt = doubt
        self.birth = birth
        self.target = tracker.scene.system.target(fd)
        self.kind = "shm" if self.target.startswith("/dev/shm/") else "fd"
        self.native = False
        self.wrapper: weakref.ref[Any] | None = None

    def alive(self) -> bool:
        # The tuple is replaced whenever the number is opened again, even for the same file.
        return self._tracker.known.get(self._fd) is self._identity and file_identity(self._fd) == self._identity

    def describe(self) -> Facts:
        name, noun, label = self.target, "descriptor", f"fd {self._fd}"
        if name.startswith("socket:"):
            address = socket_address(self._fd)
            name, noun, label = address or "socket", "socket", address or label
        elif name.startswith("pipe:"):
            name = noun = "pipe"
        elif not name.startswith(_UNNAMED):
            noun, label = "file", name
        if any(function == "Pipe" for _, _, function in self.birth.stack):
            noun = "pipe"  # a duplex multiprocessing.Pipe is a pair of sockets
        subject = "shared_file" if self.kind == "shm" else "descriptor" if self.native else noun
        if subject == "file" and self.wrapper is None:
            subject = "raw_descriptor"
        return Facts(name, subject, noun, "still open", label, doubt=self._doubt)

    def may_end(self, threads_at_work: bool) -> bool:
        native_thread_may_close = self.native and not self.target.startswith("/")
        return native_thread_may_close or threads_at_work

    def handles(self) -> Iterable[Hashable]:
        yield "fd", self._fd
        if self.wrapper is not None and (wrapper := self.wrapper()) is not None:
            yield id(wrapper)
        elif self.native:
            yield "name", self.target  # a native object can't be seen into, but its path is often kept by it
        else:
            yield "number", self._fd


class Descriptors:
    """Counts descriptors, and lists them only when Python's own calls do not explain the count."""

    kinds: tuple[str, ...] = ("fd",)

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.known = self._scan()
        self._count = scene.system.count_descriptors()
        #: The last opening of each number since the poll: its birth, identity and Python object.
        self._opened: dict[int, tuple[Birth, Identity | None, weakref.ref[Any] | None]] = {}
        #: The same for a plain `open` in the user's code, in a form that is quicker to write.
        self._files: dict[int, tuple[weakref.ref[Any], Tenure, CodeType, int]] = {}
        #: The threads that are fetching a descriptor from another process.
        self._fetching: set[int] = set()
        scene.gauges["fd"] = lambda: self._count

        patches = scene.patches
        shared = io.open is builtins.open
        patches.wrap(builtins, "open", self._wrap_open)
        if shared:
            patches.set(io, "open", builtins.open)
            if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 binds it on import
                patches.set(accessor, "open", builtins.open)
        patches.after("fd", os, "open", lambda fd, *args, **kwargs: self._record(fd, brief=True))
        patches.wrap(os, "dup2", self._wrap_dup2)
        for name in "dup", "memfd_create", "eventfd", "pidfd_open":
            patches.after("fd", os, name, lambda fd, *args, **kwargs: self._record(fd))
        for name in "pipe", "pipe2", "openpty":
            patches.after("fd", os, name, lambda fds, *args: self._record(*fds))
        patches.after("fd", socket.socket, "__init__", self._record_socket)
        if hasattr(selectors.DefaultSelector, "fileno"):
            patches.after("fd", selectors.DefaultSelector, "__init__", self._record_selector)
        scene.imports.when_loaded("fd", "_posixshmem", self._patch_shm_open)
        scene.imports.when_loaded("fd", "sqlite3", self._patch_sqlite)
        scene.imports.when_loaded("fd", "multiprocessing.resource_sharer", self._patch_sharer)

    def _wrap_open(self, original: Call) -> Call:
        # The one frequent call that is patched, so it takes no stack and no fstat if it can help it.
        scene, files, patches = self.scene, self._files, self.scene.patches
        user_files, caller, ref, get_ident = scene.births.user_files, sys._getframe, weakref.ref, real.get_ident
        may_warn = sys.flags.warn_default_encoding

        def wrapper(file: Any, *args: Any, **kwargs: Any) -> Any:
            if may_warn or len(args) > 1 or (kwargs and "buffering" in kwargs):
                stream = forward(original, file, *args, **kwargs)
            else:
                stream = original(file, *args, **kwargs)
            try:
                frame = caller(1)
            except ValueError:  # called straight from C, as by atexit
                return stream
            code = frame.f_code
            # `<module>` may be an import, and `__init__` a maker.
            plain = code.co_filename in user_files and code.co_name not in ("<module>", "__init__")
            if plain and type(file) is not int and get_ident() == scene.runner and type(stream) in _STREAMS:
                files[stream.fileno()] = ref(stream), scene.current, code, frame.f_lineno
            else:
                patches.notify("fd", self._record_file, file, stream)
            return stream

        return wrapper

    def _record_file(self, file: object, stream: Any) -> None:
        if type(stream) not in _STREAMS:
            return  # someone's fake was in place before our patch
        if type(file) is int:
            self._adopt(file, stream)
        else:
            self._opened[stream.fileno()] = self.scene.birth(brief=True), None, weakref.ref(stream)

    def _wrap_dup2(self, dup2: Call) -> Call:
        def wrapper(fd: int, fd2: int, inheritable: bool = True) -> Any:
            result = dup2(fd, fd2, inheritable)
            if result > 2:  # redirecting a standard stream opens nothing
                self.scene.patches.notify("fd", self._redirected, result)
            return result

        return wrapper

    def _redirected(self, fd: int) -> None:
        identity = file_identity(fd)
        if identity == self.known.get(fd):
            self._opened.pop(fd, None)  # put back as it was
        else:
            self._record(fd)

    def _patch_shm_open(self, module: Any) -> None:
        self.scene.patches.after("fd", module, "shm_open", lambda fd, *args, **kwargs: self._record(fd))

    def _patch_sqlite(self, sqlite3: Any) -> None:
        def wrap_connect(connect: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self.scene.attributing_descriptors(lambda fd: self.scene.birth()):
                    return forward(connect, *args, **kwargs)

            return wrapper

        self.scene.patches.wrap(sqlite3, "connect", wrap_connect)

    def _patch_sharer(self, resource_sharer: Any) -> None:
        # Each tensor from a worker is fetched over two sockets, which are closed before the call returns.
        def wrap_detach(detach: Call) -> Call:
            def wrapper(handle: object) -> Any:
                self._fetching.add(thread := real.get_ident())
                try:
                    return detach(handle)
                finally:
                    self._fetching.discard(thread)

            return wrapper

        if hasattr(resource_sharer, "DupFd"):
            self.scene.patches.wrap(resource_sharer.DupFd, "detach", wrap_detach)

    def _record(self, *fds: int, brief: bool = False) -> None:
        birth = self.scene.birth(brief=brief)
        for fd in fds:
            self._opened[fd] = birth, file_identity(fd), None

    def _record_selector(self, result: None, selector: Any) -> None:
        self._record(selector.fileno())

    def _record_socket(self, result: None, sock: socket.socket, *args: object, **kwargs: object) -> None:
        if real.get_ident() not in self._fetching:
            self._adopt(sock.fileno(), sock)

    def _adopt(self, fd: int, wrapper: object) -> None:
        """A Python object has been put around a descriptor, which may be an old one."""
        identity = file_identity(fd)
        birth, recorded, _ = self._opened.get(fd, (None, None, None))
        if birth is not None and recorded == identity:
            self._opened[fd] = birth, identity, weakref.ref(wrapper)
        elif identity != self.known.get(fd) and fd > 2:
            self._opened[fd] = self.scene.birth(), identity, weakref.ref(wrapper)

    def _scan(self) -> dict[int, Identity]:
        return {fd: identity for fd in self.scene.system.descriptors() if (identity := file_identity(fd))}

    def poll(self) -> Iterable[Suspect]:
        count = self.scene.system.count_descriptors()
        if count == self._count and not (self._files or self._opened or self.scene.native_descriptors):
            return ()
        before = len(self.known)
        suspects = list(self._recorded())
        unexplained = count - self._count - (len(self.known) - before)
        self._count = count
        if unexplained:
            suspects += self._unrecorded(unexplained)
        return suspects

    def _recorded(self) -> Iterator[OpenDescriptor]:
        native = self.scene.native_descriptors
        while self._files:
            fd, (stream, tenure, code, line) = self._files.popitem()
            if _is_open(stream) or fd not in self._opened:
                self._opened[fd] = Birth(tenure, ((code.co_filename, line, code.co_name),)), None, stream
        for fd in [*self._opened, *(native.keys() - self._opened.keys())]:
            birth, recorded, wrapper = self._opened.pop(fd, (None, None, None))
            native_birth, identity = native.pop(fd, None), file_identity(fd)
            if identity is None:
                self.known.pop(fd, None)
                continue
            if birth is not None and (identity == recorded or (recorded is None and _is_open(wrapper))):
                self.known[fd] = identity
                suspect = OpenDescriptor(self, fd, birth)
                suspect.wrapper = wrapper
                yield suspect
            elif native_birth is not None:
                self.known[fd] = identity
                suspect = OpenDescriptor(self, fd, native_birth)
                suspect.native = True
                yield suspect

    def _unrecorded(self, unexplained: int) -> Iterator[OpenDescriptor]:
        """Find what native code has opened."""
        scene, known = self.scene, self.known
        listed = self._scan()
        # What a background thread has opened since the count belongs to the next poll.
        new = [fd for fd in listed if fd > 2 and listed[fd] != known.get(fd) and fd not in self._opened]
        closed = [fd for fd in known if fd not in listed and file_identity(fd) != known[fd]]
        for fd in closed:
            del known[fd]
        known.update((fd, listed[fd]) for fd in new)
        # A native open that hid behind a close in an earlier poll shows up only now, beyond the count.
        if unexplained <= 0:
            return
        targets = {fd: scene.system.target(fd) for fd in new}
        # A singleton, such as the CUDA driver, opens pipes and sockets as it starts.
        singleton_started = scene.singleton_started or any(t.startswith("/dev/nvidia") for t in targets.values())
        scene.singleton_started = False
        for fd, target in targets.items():
            is_file = target.startswith("/")
            name = socket_address(fd) if target.startswith("socket:") else target
            # Shared tensors are the shm tracker's.
            if is_singleton(name) or target.startswith("/dev/shm/torch_") or (singleton_started and not is_file):
                continue
            birth = (None if is_file else scene.native_networker) or Birth(scene.current)
            doubt = ""
            if target.startswith(_UNNAMED):
                doubt = "native code opened it, and may mean to keep it"
            elif len(new) > unexplained or scene.foreign_threads():
                doubt = "native code opened it, and it may belong to another test"
            suspect = OpenDescriptor(self, fd, birth, doubt)
            suspect.native = True
            yield suspect


def _is_open(wrapper: weakref.ref[Any] | None) -> bool:
    stream = wrapper() if wrapper is not None else None
    try:
        return stream is not None and not stream.closed
    except ValueError:  # detached
        return False
