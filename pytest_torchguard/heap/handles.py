"""Recognising the Python objects behind a resource, without running any of the user's code.

A handle is an object's `id`, or a tuple such as `("descriptor", 7)`. Each tracked resource lists its handles. A walk
over the heap then reads the handles of each object that it meets, and a match means that the object holds the resource.
"""

import contextlib
import gc
import io
import pathlib
import select
import socket
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from types import CoroutineType, FunctionType, GeneratorType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from pytest_torchguard.heap.tensors import MEMORY, tensor_readers

Reader = Callable[[Any], Iterator[Hashable]]
#: Matches every native object: one that an extension module defines, and that can be closed. We can't see inside it.
ANY_NATIVE_OBJECT = ("any native object",)

_CLOSING_METHODS = ("close", "term", "__exit__")
# The types of a method that is written in C, with Cython, with pybind11 and with nanobind.
NATIVE_METHOD_TYPES = ("method_descriptor", "cython_function_or_method", "instancemethod", "nb_method")
# Of the standard library, only these keep a descriptor that they don't tell. Some extensions claim to be `builtins`.
_NATIVE_STDLIB_MODULES = ("builtins", "mmap", "posix", "_dbm", "_gdbm")


def is_handle(handle: Hashable, *sorts: str) -> bool:
    return isinstance(handle, tuple) and handle[0] in sorts


def is_a(item: object, base: type) -> bool:
    """`isinstance`, without asking the object for its `__class__`."""
    return type.__subclasscheck__(base, type(item))


def class_attributes(cls: type) -> dict[str, Any]:
    return type.__dict__["__dict__"].__get__(cls)  # type: ignore[no-any-return]


def name_of(cls: Any) -> str:
    return str(type.__dict__["__name__"].__get__(cls))


def mro_of(cls: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(cls)  # type: ignore[no-any-return]


def module_of(cls: Any) -> str:
    with contextlib.suppress(AttributeError):
        if type(name := type.__dict__["__module__"].__get__(cls)) is str:
            return name
    return ""


def package_of(cls: type) -> str:
    return module_of(cls).partition(".")[0]


def module_file(name: str) -> str:
    """The file of a loaded module. Without one, a name that counts as the platform's."""
    file = attributes(sys.modules.get(name)).get("__file__")
    return file if type(file) is str else "<none>"


def attributes(instance: object) -> dict[str, Any]:
    """`vars`, but past any property or `__getattribute__`."""
    for base in mro_of(type(instance)):
        slot: Any = class_attributes(base).get("__dict__")
        if type(slot) in (GetSetDescriptorType, MemberDescriptorType):
            return slot.__get__(instance)  # type: ignore[no-any-return]
    return {}


def _file(file: io.FileIO) -> Iterator[Hashable]:
    with contextlib.suppress(ValueError):
        yield "descriptor", io.FileIO.fileno(file)


def _socket(sock: socket.socket) -> Iterator[Hashable]:
    yield "descriptor", socket.SocketType.fileno(sock)


def _epoll(poller: Any) -> Iterator[Hashable]:
    with contextlib.suppress(ValueError):
        yield "descriptor", poller.fileno()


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
        yield native_handle(connection)


def is_native(cls: type) -> bool:
    if cls is GeneratorType or cls is CoroutineType or cls is memoryview:
        return False
    for base in mro_of(cls):
        members = class_attributes(base)
        if any(type(members.get(name)).__name__ in NATIVE_METHOD_TYPES for name in _CLOSING_METHODS):
            package = package_of(base)
            return package in _NATIVE_STDLIB_MODULES or package not in (*sys.stdlib_module_names, "torch")
    return False


def _connection(pipe: object) -> Iterator[Hashable]:
    yield "descriptor", attributes(pipe).get("_handle")


def _number(number: int) -> Iterator[Hashable]:
    yield "number", number


def _text(text: str) -> Iterator[Hashable]:
    yield "name", text


def _path(path: pathlib.Path) -> Iterator[Hashable]:
    yield "name", str(path)


def _function(function: FunctionType) -> Iterator[Hashable]:
    yield "code", function.__code__.co_filename, function.__code__.co_name


class Readers:
    """Only those that can give one of the wanted handles. Types go by id, because a metaclass may define `__hash__`."""

    def __init__(self, wanted: Collection[Hashable]) -> None:
        #: The first word of each wanted handle that has one.
        self.sorts = sorts = {handle[0] for handle in wanted if isinstance(handle, tuple)}
        self._wants_native = not sorts.isdisjoint(("native", *ANY_NATIVE_OBJECT))
        self._exact: dict[int, Reader] = {}
        self._bases: list[tuple[type, Reader]] = []
        if "number" in sorts:
            self._exact[id(int)] = _number
        if "name" in sorts:
            self._exact |= {id(str): _text, id(pathlib.PosixPath): _path, id(pathlib.WindowsPath): _path}
        if "code" in sorts:
            self._exact[id(FunctionType)] = _function
        if "descriptor" in sorts or self._wants_native:  # we can see into these, so they don't count as native
            self._bases += [(io.FileIO, _file), (socket.SocketType, _socket)]
            self._bases += [(getattr(select, name), _epoll) for name in ("epoll", "kqueue") if hasattr(select, name)]
            if connection := sys.modules.get("multiprocessing.connection"):
                self._bases.append((connection._ConnectionBase, _connection))
        if self._wants_native and (sqlite := sys.modules.get("_sqlite3")):
            self._bases.append((sqlite.Connection, _database))
        if self._wants_native and (store := getattr(sys.modules.get("torch._C._distributed_c10d"), "Store", None)):
            self._bases.append((store, _native))
        if not sorts.isdisjoint(MEMORY):
            self._bases += tensor_readers()

    def of(self, cls: type) -> Reader | None:
        inherited = (reader for base, reader in self._bases if type.__subclasscheck__(base, cls))
        reader = self._exact.get(id(cls)) or next(inherited, None)
        return reader or (_native if self._wants_native and is_native(cls) else None)


def objects_with(handle: Hashable) -> Iterator[Any]:
    """The objects behind a resource, wherever they are."""
    readers, heap = Readers([handle]), gc.get_objects()
    by_class = {key: readers.of(cls) for key, cls in {id(type(item)): type(item) for item in heap}.items()}
    return (item for item in heap if (read := by_class[id(type(item))]) and handle in read(item))


def each_has_one_holder(objects: list[Any]) -> bool:
    """Whether exactly one reference leads to each, besides this list's."""
    # So it is with this object. The number that Python gives varies by version.
    control = [object()]
    return set(map(sys.getrefcount, objects)) <= set(map(sys.getrefcount, [control[0]]))


def objects_that_store(value: object) -> list[Any]:
    """The objects that have this value as an attribute."""
    referrers = gc.get_referrers(value)
    # Some keep their attributes in a dict of their own, which is then the referrer.
    dicts = [referrer for referrer in referrers if type(referrer) is dict]
    candidates = [*referrers, *gc.get_referrers(*dicts)] if dicts else referrers
    return [each for each in candidates if any(item is value for item in list(attributes(each).values()))]
