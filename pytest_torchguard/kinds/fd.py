"""File descriptors: files, sockets and pipes.

`Openings` records each descriptor that Python's own calls open. At each poll, `Descriptors` turns those that are still
open into tracked resources. It lists all descriptors only if their count shows that native code has opened more.
"""

from __future__ import annotations

import builtins
import glob
import io
import logging
import os
import pathlib
import re
import selectors
import socket
import sys
import traceback
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from pytest_torchguard.system.backend import is_path, is_segment
from pytest_torchguard.system.limits import descriptor_limit
from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.system.sockets import opens_a_socket, socket_address
from pytest_torchguard.system.unmocked import Identity, file_identity, unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import MOST_CAUSES, Explanation, Failure
from pytest_torchguard.tracking.globs import path_glob
from pytest_torchguard.tracking.handles import native_handle
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.native import NativeCall
from pytest_torchguard.tracking.release import NotReleased, objects_that_store, objects_with, within_time_limit
from pytest_torchguard.tracking.singletons import GPU_DEVICES, is_singleton, matches_any
from pytest_torchguard.tracking.tracked import CompositeType, Creation, Description, PartType, Tracked

__tracebackhide__ = True

_STREAMS = frozenset((io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO))
# Paths that are no files: a memfd, a device node, and a temporary file in /dev/shm that never had a name.
_NO_FILE = re.compile(r"/memfd:|/dev/(?!shm/[^#])")
#: The modules of the standard library that open a file for an object of their own.
_WRAPPING_MODULES = ("bz2", "gzip", "lzma", "tarfile", "wave", "zipfile")
_DATABASE_SUFFIX = re.compile(r"-(wal|shm|journal)$")

#: Its creation, its identity if that was read, and the file or socket object if it has one.
#: A plain tuple, because each `open` makes one.
_Opening = tuple[Creation, Identity | None, "weakref.ref[Any] | None"]


class Openings:
    def __init__(self, context: TrackerContext, known: Mapping[int, Identity]) -> None:
        """`known` is what was open at the last poll."""
        self._context = context
        self._known = known
        #: The latest opening of each number. Each poll empties it.
        self.recorded: dict[int, _Opening] = {}

        patches = context.patches
        same_function = io.open is builtins.open
        patches.wrap(builtins, "open", self._wrap_open)
        if same_function:
            patches.set(io, "open", builtins.open)
            if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 binds `open` on import
                patches.set(accessor, "open", builtins.open)
        patches.wrap(os, "dup2", self._wrap_dup2)
        patches.after("fd", os, "open", self._record_os_open, undo=unmocked.close)
        for name in "dup", "memfd_create", "eventfd", "pidfd_open":
            patches.after("fd", os, name, lambda fd, *args, **kwargs: self._record(fd), undo=unmocked.close)
        for name in "pipe", "pipe2", "openpty":
            patches.after("fd", os, name, lambda fds, *args: self._record(*fds), undo=_close_both)
        if sys.platform == "win32":
            patches.after("fd", sys.modules["msvcrt"], "open_osfhandle", lambda fd, *args: self._record(fd))
        else:
            patches.after("fd", socket.socket, "__init__", self._record_socket)
        if hasattr(selectors.DefaultSelector, "fileno"):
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
                context.writes.begin(stream.name)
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
            self._context.writes.begin(path)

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
        self._context.patches.after("fd", module, "shm_open", lambda fd, *args, **kwargs: self._record(fd))

    def _patch_sqlite(self, sqlite3: Any) -> None:
        def wrap_connect(connect: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self._context.native.attributing(lambda fd: self._context.creation()) as call:
                    connection = forward(connect, *args, **kwargs)
                    call.holder, call.is_database = native_handle(connection), True
                    return connection

            return wrapper

        self._context.patches.wrap(sqlite3, "connect", wrap_connect)
        self._context.patches.set(sqlite3.dbapi2, "connect", sqlite3.connect)  # SQLAlchemy calls this one


class OpenDescriptor(Tracked):
    part_type = PartType.DESCRIPTOR

    def __init__(
        self,
        tracker: Descriptors,
        fd: int,
        creation: Creation,
        *,
        file_object: weakref.ref[Any] | None = None,
        call: NativeCall | None = None,
        warn_reason: str = "",
    ) -> None:
        """`file_object` is its file or socket object. `call` is set if native code opened it."""
        self._known = tracker.known
        self._fd = fd
        self._identity = tracker.known[fd]
        self._file_object = file_object
        self.call = call
        self.native = call is not None
        self._warn_reason = warn_reason
        self.creation = creation
        self.target = tracker.context.system.target(fd)
        self.kind = "shm" if is_segment(self.target) else "fd"
        if call and _is_named_file(self.target):
            self.native_path = self.target
        self.unheld_reason = (
            "native code opened it, and no Python object holds it" if call and not self.native_path else ""
        )

    def alive(self) -> bool:
        # `is`, because the tuple is replaced whenever the number is opened again, even for the same file.
        return self._known.get(self._fd) is self._identity and file_identity(self._fd) == self._identity

    def address(self) -> str:
        return socket_address(self._fd) if self.target.startswith("socket:") else ""

    def describe(self) -> Description:
        name, noun, label = self.target, "descriptor", ""
        name_glob = glob.escape(name)
        if name.startswith("socket:"):
            label = self.address()
            name, noun = label or "socket", "socket"
            name_glob = re.sub(r":\d+$", ":*", name) if ":" in name else path_glob(name)
        elif name.startswith("pipe:"):
            name = noun = name_glob = "pipe"
        elif not name.startswith("anon_inode:"):
            noun, label, name_glob = "file", name, path_glob(name)
        if any(function == "Pipe" for _, _, function in self.creation.stack):
            noun = "pipe"  # a duplex multiprocessing.Pipe is a pair of sockets
        subject = "shared_file" if self.kind == "shm" else "descriptor" if self.native else noun
        if subject == "file" and self._file_object is None:
            subject = "raw_descriptor"
        label, prefix = (label, "") if label else (str(self._fd), "fd")
        description = Description(name, subject, noun, "still open", label, prefix, name_glob=name_glob)
        return description._replace(warn_reason=self._warn_reason, unheld_reason=self.unheld_reason)

    def may_end(self, threads_at_work: bool) -> bool:
        native_thread_may_close = self.native and not self.native_path
        return native_thread_may_close or threads_at_work

    def handles(self) -> Iterable[Hashable]:
        yield "fd", self._fd
        if self._file_object is not None and (file_object := self._file_object()) is not None:
            yield id(file_object)
        elif self.call and self.call.holder:
            yield self.call.holder
        elif self.call:
            yield "name", self.target  # we can't see into a native object, but its path is often kept beside it
        else:
            yield "number", self._fd

    def release(self) -> str:
        """Never by its number: whoever knows the number may close it again, when it stands for something else."""
        if self.call and self.call.is_database and self.call.holder:
            for connection in objects_with(self.call.holder):
                connection.close()  # SQLite allows this only in the thread that has connected
                return "closed the connection"
        file_object = self._file_object() if self._file_object else None
        owner = next(objects_with(("fd", self._fd)), None) if file_object is None else file_object
        if owner is None:
            raise NotReleased("no Python object owns the descriptor, and its number may be closed again")
        if any(owner is stream for stream in (sys.stdin, sys.stdout, sys.stderr)):
            raise NotReleased("it is in use as a standard stream")
        within_time_limit(_outermost_owner(owner).close)  # it may have to flush into a pipe that nobody reads
        return "closed it"


def _outermost_owner(stream: object) -> Any:
    """For example the ZipFile around a file. It has to write its end, and would raise later if the file were closed."""
    for owner in objects_that_store(stream):
        if type(owner).__module__ in _WRAPPING_MODULES and hasattr(type(owner), "close"):
            return _outermost_owner(owner)
    return stream


def _remove_handler(handler: logging.Handler) -> str:
    for logger in logging.root, *logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.removeHandler(handler)
    handler.close()
    return "removed the handler from its loggers, and closed it"


def _close_loop(loop: Any) -> str:
    loop.close()
    return "closed the event loop"


def _stop_server(server: Any) -> str:
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in traceback.walk_stack(innermost))
    # shutdown() would wait for ever for a server that is not serving.
    if any(frame.f_code.co_name == "serve_forever" and frame.f_locals.get("self") is server for frame in frames):
        within_time_limit(server.shutdown)
    within_time_limit(server.server_close)
    return "closed the server"


class Descriptors(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        #: What was open at the last poll.
        self.known = self._scan()
        self._count = context.system.count_descriptors()
        self._openings = Openings(context, self.known)
        #: The descriptors of each SQLite database, the latest last.
        self._databases: dict[str, list[OpenDescriptor]] = {}

    def _scan(self) -> dict[int, Identity]:
        return {fd: identity for fd in self.context.system.descriptors() if (identity := file_identity(fd))}

    def level(self) -> int:
        return self._count

    def poll(self) -> Iterable[Tracked]:
        count, native = self.context.system.count_descriptors(), self.context.native.take_opened()
        if count == self._count and not (self._openings.recorded or native):
            return ()
        known_before = len(self.known)
        found = list(self._recorded(native))
        unexplained = count - self._count - (len(self.known) - known_before)
        self._count = count
        if unexplained:
            found += self._unrecorded(unexplained)
        return found

    def _recorded(self, native: dict[int, tuple[Creation, NativeCall]]) -> Iterator[OpenDescriptor]:
        """The descriptors whose opening was seen, and which are still open."""
        recorded = self._openings.recorded
        for fd in [*recorded, *(native.keys() - recorded.keys())]:
            creation, recorded_identity, file_object = recorded.pop(fd, (None, None, None))
            identity = file_identity(fd)
            if identity is None:
                self.known.pop(fd, None)
            elif creation and _is_as_recorded(identity, recorded_identity, file_object):
                self.known[fd] = identity
                yield OpenDescriptor(self, fd, creation, file_object=file_object)
            elif fd in native:
                self.known[fd] = identity
                if self._is_singleton(fd):  # as when NCCL is the first to use the GPU
                    continue
                creation, call = native[fd]
                descriptor = OpenDescriptor(self, fd, creation, call=call)
                if call.is_database:
                    others = self._connections_to(descriptor.native_path)
                    self._databases[descriptor.native_path] = [*others, descriptor]
                    if others:
                        descriptor.unheld_reason = "SQLite keeps it until the file's other connections are closed"
                yield descriptor

    def _is_singleton(self, fd: int) -> bool:
        target = self.context.system.target(fd)
        return is_singleton(socket_address(fd) if target.startswith("socket:") else target)

    def _connections_to(self, database: str) -> list[OpenDescriptor]:
        return [descriptor for descriptor in self._databases.get(database, ()) if descriptor.alive()]

    def _unrecorded(self, unexplained: int) -> Iterator[OpenDescriptor]:
        """Find what native code has opened. `unexplained` is by how much the count differs from our records."""
        context, known = self.context, self.known
        listed = self._scan()
        # What a background thread has recorded since the count was taken is left to the next poll.
        new = [fd for fd in listed if fd > 2 and listed[fd] != known.get(fd) and fd not in self._openings.recorded]
        for fd in [fd for fd in known if fd not in listed and file_identity(fd) != known[fd]]:
            del known[fd]
        known.update((fd, listed[fd]) for fd in new)
        # If the count has not risen, these were opened in an earlier test, where a close kept the count level.
        if unexplained <= 0:
            return
        targets = {fd: context.system.target(fd) for fd in new}
        # A singleton, such as the CUDA driver, opens pipes and sockets as it starts.
        driver_started = any(matches_any(target, GPU_DEVICES) for target in targets.values())
        singleton_started = context.native.take_singleton_start() or driver_started
        for fd, target in targets.items():
            is_file = _is_named_file(target)
            is_shared_tensor = target.startswith("/dev/shm/torch_")  # the shm tracker reports those
            if self._is_singleton(fd) or is_shared_tensor or (singleton_started and not is_file):
                continue
            if connections := self._connections_to(_DATABASE_SUFFIX.sub("", target)):
                # SQLite opens these on the first query. They go with the connection, whoever made the query.
                yield OpenDescriptor(self, fd, connections[-1].creation, call=connections[-1].call)
                continue
            creation = (None if is_file else context.native.socket_owner()) or Creation(context.current)
            unsure = len(new) > unexplained or context.other_owners_have_threads()
            warn_reason = "native code opened it, and it may belong to another test" if unsure else ""
            yield OpenDescriptor(self, fd, creation, call=NativeCall(), warn_reason=warn_reason)


def _is_named_file(target: str) -> bool:
    return is_path(target) and not _NO_FILE.match(target)


def _close_both(fds: tuple[int, int]) -> None:
    for fd in fds:
        unmocked.close(fd)


class DescriptorsAndHandles(Descriptors):
    """For Windows, where a socket has no descriptor."""

    def __init__(self, context: TrackerContext) -> None:
        from pytest_torchguard.tracking.windows_handles import Handles  # it can't be imported elsewhere

        super().__init__(context)
        self._handles = Handles(context)

    def level(self) -> int:
        return super().level() + self._handles.level()

    def poll(self) -> Iterable[Tracked]:
        return [*super().poll(), *self._handles.poll()]


def _is_as_recorded(identity: Identity, recorded: Identity | None, file_object: weakref.ref[Any] | None) -> bool:
    """Whether a number still stands for what was opened. To be quick, `open` records only its file object."""
    if recorded is not None:
        return identity == recorded
    stream = file_object() if file_object is not None else None
    try:
        return stream is not None and not stream.closed
    except ValueError:  # it was detached from its buffer
        return False


def _explain_no_descriptors(failure: Failure) -> Iterator[str]:
    yield f"The process ran out of descriptors: the limit is {descriptor_limit()}. A kept shared tensor takes one too."
    yield from failure.biggest_owners(("fd", "shm"), "descriptor")


def _explain_port_in_use(failure: Failure) -> Iterator[str]:
    yield "Something still listens on this port."
    numbers = set(re.findall(r"\d+", failure.text))
    sockets = [(item, address) for item in failure.alive(Tracked) if ":" in (address := item.address())]
    named = [(item, address) for item, address in sockets if address.rpartition(":")[2] in numbers]
    lines = (f"{address} is held by {failure.owner_and_line(item)}." for item, address in named or sockets)
    yield from list(dict.fromkeys(lines))[:MOST_CAUSES]


KIND = Kind(
    "fd",
    DescriptorsAndHandles if sys.platform == "win32" else Descriptors,
    uses=("thread", "distributed"),
    action="opened",
    timeline_title="Descriptors",
    advice={
        "file": "Use `with open(...) as file:`, or call file.close().",
        "raw_descriptor": "Call os.close(fd). tempfile.mkstemp() returns such a descriptor too.",
        "socket": "Use `with socket(...) as sock:`, or call sock.close().",
        "pipe": "Close both ends: connection.close(), or os.close(fd).",
        "descriptor": "Call close() on the object that opened it, or drop that object.",
    },
    composites=(
        CompositeType(
            "log_handler",
            "logging handler",
            "Call logger.removeHandler(handler) and handler.close().",
            ("logging:_open",),
            release=_remove_handler,
        ),
        CompositeType(
            "event_loop",
            "event loop",
            "Call loop.close(), or use asyncio.run().",
            ("asyncio.selector_events:__init__", "asyncio.proactor_events:__init__"),
            release=_close_loop,
        ),
        CompositeType(
            "server",
            "socket server",
            "Call server.shutdown() if it is serving, and server.server_close().",
            is_method=lambda code: code.co_name == "__init__" and "server_bind" in code.co_names,
            release=_stop_server,
        ),
    ),
    explanations=(
        Explanation(r"Too many open files|received 0 items of ancdata", _explain_no_descriptors),
        Explanation(r"(?i)address already in use|WinError 10048", _explain_port_in_use),
    ),
)
