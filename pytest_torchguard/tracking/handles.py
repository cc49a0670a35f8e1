"""Recognising the Python objects behind a resource, without running any of the user's code.

A handle is an object's `id`, or a tuple such as `("fd", 7)`. Each tracked resource lists its handles. A walk
over the heap then reads the handles of each object that it meets, and a match means that the object holds the resource.
"""

import contextlib
import io
import socket
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

Reader = Callable[[Any], Iterator[Hashable]]
#: Stands for whatever an autograd graph has saved. No walk can see into one, so it matches any new device memory.
GRAPH = ("autograd graph",)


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


def _connection(pipe: object) -> Iterator[Hashable]:
    yield "fd", attributes(pipe).get("_handle")


def _number(number: int) -> Iterator[Hashable]:
    yield "number", number


def _text(text: str) -> Iterator[Hashable]:
    yield "name", text


def _function(function: FunctionType) -> Iterator[Hashable]:
    yield "code", function.__code__.co_filename, function.__code__.co_name


def _storage(storage: Any) -> Iterator[Hashable]:
    base = sys.modules["torch"]._C.StorageBase
    yield "storage", base._cdata.__get__(storage)
    with contextlib.suppress(RuntimeError):
        yield "address", base.data_ptr(storage)
    if (device := base.device.__get__(storage)).type == "cuda":
        yield "device", device.index


def _tensor(tensor: Any) -> Iterator[Hashable]:
    native = sys.modules["torch"]._C
    base = native._TensorBase
    found: list[Hashable] = []
    # Sparse, meta and fake tensors have no storage to ask.
    with native.DisableTorchFunction(), contextlib.suppress(RuntimeError, NotImplementedError):
        leaf = base.is_leaf.__get__(tensor)
        if not leaf:
            found.append(GRAPH)
        for part in tensor, base.grad.__get__(tensor) if leaf else None:
            if part is not None and not base.is_meta.__get__(part):
                found += _storage(base.untyped_storage(part))
    yield from found


class Readers(dict[int, Reader | None]):
    """The reader for each type, by its id, because a metaclass may define `__hash__`."""

    def __init__(self) -> None:
        self._exact: dict[int, Reader] = {id(int): _number, id(str): _text, id(FunctionType): _function}
        self._bases: list[tuple[type, Reader]] = [
            (io.FileIO, _file),
            (socket.SocketType, _socket),
        ]
        if connection := sys.modules.get("multiprocessing.connection"):
            self._bases.append((connection._ConnectionBase, _connection))
        if (native := getattr(sys.modules.get("torch"), "_C", None)) is not None:
            self._bases += [(native._TensorBase, _tensor), (native.StorageBase, _storage)]

    def learn(self, cls: type) -> Reader | None:
        inherited = (reader for base, reader in self._bases if type.__subclasscheck__(base, cls))
        reader = self[id(cls)] = self._exact.get(id(cls)) or next(inherited, None)
        return reader


def addresses_of_tensors(heap: list[object]) -> set[int]:
    """Where the data of each tensor and storage among these objects begins."""
    readers = Readers()
    found: set[int] = set()
    for item in heap:
        cls = type(item)
        reader = readers[id(cls)] if id(cls) in readers else readers.learn(cls)
        if reader is _tensor or reader is _storage:
            found.update(h[1] for h in reader(item) if isinstance(h, tuple) and h[0] == "address")
    return found
