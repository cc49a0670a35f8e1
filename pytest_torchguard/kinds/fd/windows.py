"""What has a descriptor on other systems, but only a handle on Windows: sockets, connections and databases.

The fd tracker reports them. A handle's number is soon reused and says nothing of what it stands for, so each is
followed through the Python objects that wrap it.
"""

from __future__ import annotations

import socket
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.heap.handles import attributes, native_handle, objects_with
from pytest_torchguard.kinds.fd.descriptor import Descriptor
from pytest_torchguard.kinds.fd.openings import patch_connect
from pytest_torchguard.kinds.fd.sockets import address_of, opens_a_socket
from pytest_torchguard.system import windows
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.globs import path_glob
from pytest_torchguard.tracking.kind import Tracker
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

__tracebackhide__ = True

# Windows opens these by itself, at any time, for its messages and locales.
_SYSTEM_FILES = (".mui", ".nls")


class _Handle(Descriptor):
    def __init__(self, number: int, creation: Creation) -> None:
        self.number = number
        self.creation = creation
        #: Set once we know that its number stands for nothing, or for something else.
        self.closed = False


class _Database(_Handle):
    def __init__(self, number: int, creation: Creation, path: str, connection: object) -> None:
        super().__init__(number, creation)
        self._path = path
        self._connection = native_handle(connection)  # it can't have a weak reference

    def alive(self) -> bool:
        return not self.closed and windows.path_of_handle(self.number) == self._path

    def describe(self) -> Description:
        return Description(self._path, "descriptor", "file", "still open", self._path, name_glob=path_glob(self._path))

    def handles(self) -> Iterable[Hashable]:
        return [self._connection]

    def release(self) -> str:
        for connection in objects_with(self._connection):
            connection.close()
            return "closed the connection"
        raise NotReleased("no Python object owns the handle")


class _Channel(_Handle):
    """A socket or a pipe. A socket can pass from one wrapper to another, as to a TLS socket, or have none."""

    def __init__(self, number: int, creation: Creation, noun: str) -> None:
        super().__init__(number, creation)
        self._noun = noun
        self.wrappers: list[weakref.ref[Any]] = []

    def _open_wrappers(self) -> Iterator[Any]:
        for ref in self.wrappers:
            wrapper = ref()
            if wrapper is not None and _number_of(wrapper) == self.number:
                yield wrapper

    def alive(self) -> bool:
        if self.closed:
            return False
        return any(True for _ in self._open_wrappers()) if self.wrappers else windows.is_socket(self.number)

    def address(self) -> str:
        return next((address_of(each) for each in self._open_wrappers() if _is_socket(each)), "")

    def describe(self) -> Description:
        noun = self._noun
        if address := self.address():
            return Description(address, noun, noun, "still open", address, name_glob=f"{address.rpartition(':')[0]}:*")
        return Description(noun, noun, noun, "still open", str(self.number), "handle", name_glob=noun)

    def handles(self) -> Iterable[Hashable]:
        return [id(wrapper) for wrapper in self._open_wrappers()] or [("number", self.number)]

    def release(self) -> str:
        for wrapper in self._open_wrappers():
            wrapper.close()
            return "closed it"
        raise NotReleased("no Python object owns the handle, and its number may be closed again")


def _is_socket(wrapper: object) -> bool:
    return issubclass(type(wrapper), socket.SocketType)


def _number_of(wrapper: Any) -> int | None:
    return socket.SocketType.fileno(wrapper) if _is_socket(wrapper) else attributes(wrapper).get("_handle")


class Handles(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        #: The latest that each number has stood for.
        self._latest: dict[int, _Handle] = {}
        self._new: dict[int, _Handle] = {}
        # A socket changes wrappers by `detach`, and a bare one ends in `socket.close` (cpython Lib/socket.py, ssl.py).
        context.patches.after("fd", socket.socket, "__init__", self._socket_made)
        context.patches.after("fd", socket.socket, "detach", self._socket_detached)
        context.patches.after("fd", socket, "close", lambda result, number: self._forget(number))
        for package in MULTIPROCESSING:
            context.imports.when_loaded("fd", f"{package}.connection", self._patch_connections)
        context.imports.when_loaded("fd", "sqlite3", self._patch_sqlite)

    def poll(self) -> Iterable[Tracked]:
        new, self._new = self._new, {}
        return [handle for handle in list(new.values()) if handle.alive()]

    def level(self) -> int:
        return sum(handle.alive() for handle in list(self._latest.values()))

    def _add(self, handle: _Handle) -> None:
        self._forget(handle.number)
        self._latest[handle.number] = self._new[handle.number] = handle

    def _forget(self, number: int) -> None:
        if previous := self._latest.pop(number, None):
            previous.closed = True

    def _open_channel(self, number: int) -> _Channel | None:
        handle = self._latest.get(number)
        return handle if isinstance(handle, _Channel) and handle.alive() else None

    def _socket_made(self, result: None, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        number, creation = socket.SocketType.fileno(sock), self.context.creation()
        if opens_a_socket(creation.stack, *args, **kwargs):
            channel = _Channel(number, creation, "socket")
            channel.wrappers.append(weakref.ref(sock))
            self._add(channel)
        elif older := self._open_channel(number):
            older.wrappers.append(weakref.ref(sock))

    def _socket_detached(self, number: int, sock: socket.socket) -> None:
        if isinstance(channel := self._latest.get(number), _Channel):
            channel.wrappers = [ref for ref in channel.wrappers if ref() is not sock]

    def _patch_connections(self, module: Any) -> None:
        def socket_wrapped(result: None, connection: Any, *args: object, **kwargs: object) -> None:
            if channel := self._open_channel(connection.fileno()):
                channel.wrappers.append(weakref.ref(connection))

        def pipe_made(result: None, connection: Any, *args: object, **kwargs: object) -> None:
            channel = _Channel(connection.fileno(), self.context.creation(), "pipe")
            channel.wrappers.append(weakref.ref(connection))
            self._add(channel)

        # The first wraps a socket, and the second a named pipe (cpython Lib/multiprocessing/connection.py).
        self.context.patches.after("fd", module.Connection, "__init__", socket_wrapped)
        self.context.patches.after("fd", module.PipeConnection, "__init__", pipe_made)

    def _patch_sqlite(self, sqlite3: Any) -> None:
        notify = self.context.patches.notify

        def wrap_connect(connect: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                before = notify("fd", windows.handles_without_descriptor)
                connection = forward(connect, *args, **kwargs)
                notify("fd", self._record_database, connection, before)
                return connection

            return wrapper

        patch_connect(self.context.patches, sqlite3, wrap_connect)

    def _record_database(self, connection: object, before: set[int]) -> None:
        for number in windows.handles_without_descriptor() - before:
            path = windows.path_of_handle(number)
            if path and not path.lower().endswith(_SYSTEM_FILES):
                self._add(_Database(number, self.context.creation(), path, connection))
