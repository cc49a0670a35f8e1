"""Recording the descriptors that Python's own calls open."""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import selectors
import socket
import sys
import weakref
from collections.abc import Mapping
from types import CodeType
from typing import Any

from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.system.unmocked import Identity, file_identity, unmocked
from pytest_torchguard.trackers.births import Birth, Tenure
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True

_STREAMS = frozenset((io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO))


class Openings:
    def __init__(self, scene: Scene, known: Mapping[int, Identity]) -> None:
        """`known` is what was open at the last poll, which also empties the records."""
        self._scene = scene
        self._known = known
        #: The last opening of each number since the poll: its birth, identity and Python object.
        self.recorded: dict[int, tuple[Birth, Identity | None, weakref.ref[Any] | None]] = {}
        #: The same for a plain `open` in the user's code, in a form that is quicker to write.
        self.plain_files: dict[int, tuple[weakref.ref[Any], Tenure, CodeType, int]] = {}
        #: The threads that are fetching a descriptor from another process.
        self._fetching: set[int] = set()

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
        scene, files, patches = self._scene, self.plain_files, self._scene.patches
        user_files = scene.births.stacks.user_files
        caller, ref, get_ident = sys._getframe, weakref.ref, unmocked.get_ident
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
                patches.stirred = True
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
            self.recorded[stream.fileno()] = self._scene.birth(brief=True), None, weakref.ref(stream)

    def _wrap_dup2(self, dup2: Call) -> Call:
        def wrapper(fd: int, fd2: int, inheritable: bool = True) -> Any:
            result = dup2(fd, fd2, inheritable)
            if result > 2:  # redirecting a standard stream opens nothing
                self._scene.patches.notify("fd", self._redirected, result)
            return result

        return wrapper

    def _redirected(self, fd: int) -> None:
        identity = file_identity(fd)
        if identity == self._known.get(fd):
            self.recorded.pop(fd, None)  # put back as it was
        else:
            self._record(fd)

    def _patch_shm_open(self, module: Any) -> None:
        self._scene.patches.after("fd", module, "shm_open", lambda fd, *args, **kwargs: self._record(fd))

    def _patch_sqlite(self, sqlite3: Any) -> None:
        def wrap_connect(connect: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self._scene.attributing_descriptors(lambda fd: self._scene.birth()):
                    return forward(connect, *args, **kwargs)

            return wrapper

        self._scene.patches.wrap(sqlite3, "connect", wrap_connect)

    def _patch_sharer(self, resource_sharer: Any) -> None:
        # Each tensor from a worker is fetched over two sockets, which are closed before the call returns.
        def wrap_detach(detach: Call) -> Call:
            def wrapper(handle: object) -> Any:
                self._fetching.add(thread := unmocked.get_ident())
                try:
                    return detach(handle)
                finally:
                    self._fetching.discard(thread)

            return wrapper

        if hasattr(resource_sharer, "DupFd"):
            self._scene.patches.wrap(resource_sharer.DupFd, "detach", wrap_detach)

    def _record(self, *fds: int, brief: bool = False) -> None:
        birth = self._scene.birth(brief=brief)
        for fd in fds:
            self.recorded[fd] = birth, file_identity(fd), None

    def _record_selector(self, result: None, selector: Any) -> None:
        self._record(selector.fileno())

    def _record_socket(self, result: None, sock: socket.socket, *args: object, **kwargs: object) -> None:
        if unmocked.get_ident() not in self._fetching:
            self._adopt(sock.fileno(), sock)

    def _adopt(self, fd: int, wrapper: object) -> None:
        """A Python object has been put around a descriptor, which may be an old one."""
        identity = file_identity(fd)
        birth, recorded, _ = self.recorded.get(fd, (None, None, None))
        if birth is not None and recorded == identity:
            self.recorded[fd] = birth, identity, weakref.ref(wrapper)
        elif identity != self._known.get(fd) and fd > 2:
            self.recorded[fd] = self._scene.birth(), identity, weakref.ref(wrapper)
