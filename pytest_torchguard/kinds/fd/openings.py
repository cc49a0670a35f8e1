"""The patches on Python's own calls that open a descriptor."""

from __future__ import annotations

import builtins
import io
import os
import pathlib
import selectors
import socket
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from pytest_torchguard.heap.handles import native_handle
from pytest_torchguard.kinds.fd.native import NativeCalls
from pytest_torchguard.kinds.fd.sockets import opens_a_socket
from pytest_torchguard.system.patching import Call, Patches, forward
from pytest_torchguard.system.unmocked import Identity, file_identity, unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation

__tracebackhide__ = True

_STREAMS = frozenset((io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO))

#: Its creation, its identity if that was read, and the file or socket object if it has one.
#: A plain tuple, because each `open` makes one.
_Opening = tuple[Creation, Identity | None, "weakref.ref[Any] | None"]


class Writes:
    """What any tracker sees of the files that this process writes. The disk tracker listens here."""

    def __init__(self, context: TrackerContext) -> None:
        self._patches = context.patches
        self._listener: Callable[[Any, bool], None] | None = None
        #: The absolute paths of which the listener need not hear again. A test may open one log a million times.
        self.settled: set[str] = set()

    def listen(self, listener: Callable[[Any, bool], None]) -> None:
        """Call `listener(path, is_checkpoint)` as each file is begun."""
        self._listener = listener

    def begin(self, path: object, *, is_checkpoint: bool = False) -> None:
        """`path` has just been opened for writing. It is as the caller gave it, and so may be a descriptor."""
        if self._listener and (is_checkpoint or type(path) is not str or path not in self.settled):
            self._patches.notify("disk", self._listener, path, is_checkpoint)


class Openings:
    def __init__(self, context: TrackerContext, known: Mapping[int, Identity]) -> None:
        """`known` is what was open at the last poll."""
        self._context = context
        self._known = known
        self._writes = context.shared(Writes)
        #: The latest opening of each number. Each poll empties it.
        self.recorded: dict[int, _Opening] = {}

        patches = context.patches
        # `open` and `io.open` are one function, and pathlib and tempfile call the second (cpython Lib/io.py).
        same_function = io.open is builtins.open
        patches.wrap(builtins, "open", self._wrap_open)
        if same_function:
            patches.set(io, "open", builtins.open)
            # Python 3.10 binds `open` on import (cpython Lib/pathlib.py).
            if accessor := getattr(pathlib, "_NormalAccessor", None):
                patches.set(accessor, "open", builtins.open)
        # Each returns its new descriptors (cpython Modules/posixmodule.c, PC/msvcrtmodule.c).
        patches.wrap(os, "dup2", self._wrap_dup2)
        patches.after("fd", os, "open", self._record_os_open, undo=unmocked.close)
        for name in "dup", "memfd_create", "eventfd", "pidfd_open":
            patches.after("fd", os, name, lambda fd, *args, **kwargs: self._record(fd), undo=unmocked.close)
        for name in "pipe", "pipe2", "openpty":
            patches.after("fd", os, name, lambda fds, *args: self._record(*fds), undo=_close_both)
        if sys.platform == "win32":
            patches.after("fd", sys.modules["msvcrt"], "open_osfhandle", lambda fd, *args: self._record(fd))
        else:
            # accept(), dup() and socketpair() all wrap their results in this class (cpython Lib/socket.py).
            patches.after("fd", socket.socket, "__init__", self._record_socket)
        if hasattr(selectors.DefaultSelector, "fileno"):
            # It makes its epoll or kqueue here (cpython Lib/selectors.py).
            patches.after("fd", selectors.DefaultSelector, "__init__", self._record_selector)
        context.imports.when_loaded("fd", "_posixshmem", self._patch_shm_open)
        context.imports.when_loaded("fd", "sqlite3", self._patch_sqlite)

    def _wrap_open(self, original: Call) -> Call:
        context, recorded = self._context, self.recorded
        always_may_warn = sys.flags.warn_default_encoding

        def wrapper(file: Any, *args: Any, **kwargs: Any) -> Any:
            # `open` may warn about a missing encoding or about buffering, and that must name the caller's line.
            if always_may_warn or len(args) > 1 or (kwargs and "buffering" in kwargs):
                stream = forward(original, file, *args, **kwargs)
            else:
                stream = original(file, *args, **kwargs)
            # `open` is the one patched call that is frequent. In the test's own function, its line is all we need.
            caller, scope = sys._getframe().f_back, context.current
            if caller and (code := caller.f_code) is scope.code and type(stream) in _STREAMS and type(file) is not int:
                creation = Creation(scope, ((code.co_filename, caller.f_lineno, code.co_name),))
                recorded[stream.fileno()] = creation, None, weakref.ref(stream)
            else:
                context.patches.notify("fd", self._record_file, file, stream)
            if (args or kwargs) and type(stream) in _STREAMS and stream.writable():
                self._writes.begin(stream.name)
            return stream

        return wrapper

    def _record_file(self, file: object, stream: Any) -> None:
        if type(stream) not in _STREAMS:
            return  # `open` was already a fake when we patched it
        if type(file) is int:
            self._record_object(file, stream)
        else:
            self.recorded[stream.fileno()] = self._context.creation(), None, weakref.ref(stream)

    def _record_os_open(
        self, fd: int, path: object, flags: int, mode: object = None, dir_fd: int | None = None
    ) -> None:
        self._record(fd)
        if flags & os.O_CREAT and dir_fd is None:
            self._writes.begin(path)

    def _record(self, *fds: int) -> None:
        creation = self._context.creation()
        for fd in fds:
            self.recorded[fd] = creation, file_identity(fd), None

    def _record_object(self, fd: int, file_object: object) -> None:
        """A file or socket object has been put around a descriptor, which may have been open for long."""
        identity = file_identity(fd)
        creation, recorded_identity, _ = self.recorded.get(fd, (None, None, None))
        if creation is not None and recorded_identity == identity:
            self.recorded[fd] = creation, identity, weakref.ref(file_object)
        elif identity != self._known.get(fd) and fd > 2:
            self.recorded[fd] = self._context.creation(), identity, weakref.ref(file_object)

    def _record_selector(self, result: None, selector: Any) -> None:
        self._record(selector.fileno())

    def _record_socket(self, result: None, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        fd, creation = sock.fileno(), self._context.creation()
        if opens_a_socket(creation.stack, *args, **kwargs):
            self.recorded[fd] = creation, file_identity(fd), weakref.ref(sock)
        else:
            self._record_object(fd, sock)

    def _wrap_dup2(self, dup2: Call) -> Call:
        def wrapper(fd: int, fd2: int, inheritable: bool = True) -> Any:
            result = dup2(fd, fd2, inheritable)
            if result > 2:  # redirecting a standard stream opens nothing
                self._context.patches.notify("fd", self._record_redirection, result)
            return result

        return wrapper

    def _record_redirection(self, fd: int) -> None:
        if file_identity(fd) == self._known.get(fd):
            self.recorded.pop(fd, None)  # it was put back as it had been
        else:
            self._record(fd)

    def _patch_shm_open(self, module: Any) -> None:
        # SharedMemory looks it up in this module at each call (cpython Lib/multiprocessing/shared_memory.py).
        self._context.patches.after("fd", module, "shm_open", lambda fd, *args, **kwargs: self._record(fd))

    def _patch_sqlite(self, sqlite3: Any) -> None:
        def wrap_connect(connect: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self._context.shared(NativeCalls).attributing(lambda fd: self._context.creation()) as call:
                    connection = forward(connect, *args, **kwargs)
                    call.holder, call.is_database = native_handle(connection), True
                    return connection

            return wrapper

        patch_connect(self._context.patches, sqlite3, wrap_connect)


def patch_connect(patches: Patches, sqlite3: Any, make_wrapper: Callable[[Call], Call]) -> None:
    # It opens the file at once (cpython Modules/_sqlite/connection.c). SQLAlchemy calls it by the second name.
    patches.wrap(sqlite3, "connect", make_wrapper)
    patches.set(sqlite3.dbapi2, "connect", sqlite3.connect)


def _close_both(fds: tuple[int, int]) -> None:
    for fd in fds:
        unmocked.close(fd)
