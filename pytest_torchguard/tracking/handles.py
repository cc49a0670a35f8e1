"""Recognising the Python objects behind a resource, without running any of the user's code.

A handle is an object's `id`, or a tuple such as `("fd", 7)`. Each tracked resource lists its handles. A walk
over the heap then reads the handles of each object that it meets, and a match means that the object holds the resource.
"""

import contextlib
import io
import pathlib
import select
import socket
import sys
from collections.abc import Callable, Hashable, Iterator
from types import CoroutineType, FunctionType, GeneratorType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from pytest_torchguard.tracking.tensors import tensor_readers

Reader = Callable[[Any], Iterator[Hashable]]
#: Matches every native object: one that an extension module defines, and that can be closed. We can't see inside it.
ANY_NATIVE_OBJECT = ("any native object",)

_CLOSING_METHODS = ("close", "term", "__exit__")
# The types of a method that is written in C, with Cython, with pybind11 and with nanobind.
_NATIVE_METHOD_TYPES = ("method_descriptor", "cython_function_or_method", "instancemethod", "nb_method")
# Of the standard library, only these keep a descriptor that they don't tell. Some extensions claim to be `builtins`.
_NATIVE_STDLIB_MODULES = ("builtins", "mmap", "posix", "_dbm", "_gdbm")


def is_handle(handle: Hashable, *sorts: str) -> bool:
    return isinstance(handle, tuple) and handle[0] in sorts


def class_attributes(cls: type) -> dict[str, Any]:
    return type.__dict__["__dict__"].__get__(cls)  # type: ignore[no-any-return]


def attributes(instance: object) -> dict[str, Any]:
    """`vars`, but past any property or `__getattribute__`."""
    for base in type.__dict__["__mro__"].__get__(type(instance)):
        slot: Any = class_attributes(base).get("__dict__")
        if type(slot) in (GetSetDescriptorType, MemberDescriptorType):
            return slot.__get__(instance)  # type: ignore[no-any-return]
    return {}


def _file(file: io.FileIO) -> Iterator[Hashable]:
    with contextlib.suppress(ValueError):
        yield "fd", io.FileIO.fileno(file)


def _socket(sock: socket.socket) -> Iterator[Hashable]:
    yield "fd", socket.SocketType.fileno(sock)


def _epoll(poller: Any) -> Iterator[Hashable]:
    with contextlib.suppress(ValueError):
        yield "fd", poller.fileno()


def native_handle(instance: object) -> Hashable:
    """Unlike a bare `id`, it can't match an unrelated object that takes this one's place in memory."""
    return "native", id(instance), id(type(instance))


def _native(instance: object) -> Iterator[Hashable]:
    yield native_handle(instance)
    yield ANY_NATIVE_OBJECT


def _database(connection: Any) -> Iterator[Hashable]:
    sqlite = sys.modules["_sqlite3"]
    with contextlib.suppress(sqlite.ProgrammingError):  # it is closed
        sqlite.Connection.total_changes.__get__(connection)
        yield from _native(connection)


def _is_native(cls: type) -> bool:
    if cls is GeneratorType or cls is CoroutineType or cls is memoryview:
        return False
    for base in type.__dict__["__mro__"].__get__(cls):
        members = class_attributes(base)
        if any(type(members.get(name)).__name__ in _NATIVE_METHOD_TYPES for name in _CLOSING_METHODS):
            package = str(type.__dict__["__module__"].__get__(base)).partition(".")[0]
            return package in _NATIVE_STDLIB_MODULES or package not in (*sys.stdlib_module_names, "torch")
    return False


def _connection(pipe: object) -> Iterator[Hashable]:
    yield "fd", attributes(pipe).get("_handle")


def _number(number: int) -> Iterator[Hashable]:
    yield "number", number


def _text(text: str) -> Iterator[Hashable]:
    yield "name", text


def _path(path: pathlib.Path) -> Iterator[Hashable]:
    yield "name", str(path)


def _function(function: FunctionType) -> Iterator[Hashable]:
    yield "code", function.__code__.co_filename, function.__code__.co_name


class Readers(dict[int, Reader | None]):
    """The reader for each type, by its id, because a metaclass may define `__hash__`."""

    def __init__(self) -> None:
        self._exact: dict[int, Reader] = {id(int): _number, id(str): _text, id(FunctionType): _function}
        self._exact |= {id(pathlib.PosixPath): _path, id(pathlib.WindowsPath): _path}
        self._bases: list[tuple[type, Reader]] = [
            (io.FileIO, _file),
            (socket.SocketType, _socket),
        ]
        if connection := sys.modules.get("multiprocessing.connection"):
            self._bases.append((connection._ConnectionBase, _connection))
        self._bases += [(getattr(select, name), _epoll) for name in ("epoll", "kqueue") if hasattr(select, name)]
        if sqlite := sys.modules.get("_sqlite3"):
            self._bases.append((sqlite.Connection, _database))
        if store := getattr(sys.modules.get("torch._C._distributed_c10d"), "Store", None):
            self._bases.append((store, _native))
        self._bases += tensor_readers()

    def learn(self, cls: type) -> Reader | None:
        inherited = (reader for base, reader in self._bases if type.__subclasscheck__(base, cls))
        reader = self._exact.get(id(cls)) or next(inherited, None) or (_native if _is_native(cls) else None)
        self[id(cls)] = reader
        return reader
