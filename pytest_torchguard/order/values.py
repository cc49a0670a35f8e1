"""Reading one object for a comparison, without running any of the user's code, and with no string's value shown."""

import _random
import _thread
import collections
import contextlib
import contextvars
import ctypes
import enum
import functools
import gc
import itertools
import logging
import os
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import attributes, class_attributes, is_a, module_of, mro_of, name_of
from pytest_torchguard.heap.paths import LRU_CACHE
from pytest_torchguard.heap.tensors import address_of
from pytest_torchguard.heap.walk import ATOMS
from pytest_torchguard.kinds.state.values import Identity
from pytest_torchguard.model import counted

#: Of a longer container only the length is compared, and of a larger tensor only whether it was changed in place.
_MOST_ITEMS, _MOST_BYTES = 5000, 1 << 22
_LONGEST_KEY = 60
_SEQUENCES = (list, tuple, collections.deque)


class Value(NamedTuple):
    #: What a message shows.
    text: str
    #: What else must be equal if it has not changed.
    content: Hashable = None
    #: Its `id`, if it is more than its content.
    identity: int | None = None


class Step(NamedTuple):
    """From an object to one of its parts."""

    #: As it is written in a path, such as `.width` or `['width']`.
    text: str
    #: The attribute, or the key if that is a string.
    name: str = ""
    #: What tells apart the keys that are not shown.
    key: Hashable = None

    @property
    def is_private(self) -> bool:
        return self.text.startswith("._")


MISSING = Value("missing")
UNNAMED = "[...]"


def _an(noun: str) -> str:
    return f"{'an' if noun[:1] in 'aeioAEIOU' else 'a'} {noun}"


def _tensor(tensor: Any) -> Value:
    native = sys.modules["torch._C"]
    base = native._TensorBase
    with native.DisableTorchFunction(), contextlib.suppress(RuntimeError):  # a sparse or nested one lacks some of this
        text = f"a tensor of {base.dtype.__get__(tensor)} and shape {tuple(base.shape.__get__(tensor))}"
        storage, flag = base.untyped_storage(tensor), base.requires_grad.__get__(tensor)
        address, size = address_of(storage), native.StorageBase.nbytes(storage)
        if address and size <= _MOST_BYTES and base.is_cpu.__get__(tensor):
            return Value(text, (flag, zlib.crc32((ctypes.c_char * size).from_address(address))))
        return Value(text, (flag, base._version.__get__(tensor)), id(tensor))
    return Value("a tensor", identity=id(tensor))


def _array(array: Any) -> Value:
    plain = sys.modules["numpy"].asarray(array)  # a view without the subclass's methods
    content = zlib.crc32(plain.tobytes()) if plain.nbytes <= _MOST_BYTES else id(array)
    return Value(f"an array of {plain.dtype.name} and shape {plain.shape}", content)


def _torch_generator(generator: Any) -> Hashable:
    base = sys.modules["torch._C"].Generator
    is_on_cpu = base.device.__get__(generator).type == "cpu"  # to read another's state may start CUDA
    return _tensor(base.get_state(generator)).content if is_on_cpu else None


def _numpy_generator(generator: Any) -> Hashable:
    bits = getattr(generator, "_bit_generator", None) or generator.bit_generator
    return hash(repr(bits.state))


def _cache(function: Any) -> Value:
    """Only the collector is told what an `lru_cache` holds: its keys and results, or a dict of them."""
    size, held = LRU_CACHE.cache_info(function)[3], gc.get_referents(function)
    held += [value for each in held if type(each) is dict for value in each.values()]
    briefs = (_brief(each) if id(type(each)) in ATOMS else id(each) for each in held[:_MOST_ITEMS])
    return Value(f"a cache of {counted(size, 'result')}", hash(frozenset(briefs)))


def _generator(state_of: Callable[[Any], Hashable]) -> Callable[[Any], Value]:
    return lambda generator: Value("a random generator", state_of(generator))


def _sized(base: Any) -> Callable[[Any], Value]:
    def read(item: object) -> Value:
        length, is_set = base.__len__(item), base in (set, frozenset)
        members = frozenset(map(_brief, base.__iter__(item))) if is_set and length <= _MOST_ITEMS else None
        return Value(f"{_an(name_of(type(item)))} of {counted(length, 'item')}", hash(members))

    return read


def _text(base: Any) -> Callable[[Any], Value]:
    return lambda text: Value(f"{_an(base.__name__)} of length {base.__len__(text)}", base.__hash__(text))


#: By the module and name of a class, or of one of its bases. To name torch's classes so does not import torch.
_READERS: dict[tuple[str, str], Callable[[Any], Value]] = {
    **{(cls.__module__, cls.__name__): _sized(cls) for cls in (dict, set, frozenset, *_SEQUENCES)},
    **{("builtins", cls.__name__): _text(cls) for cls in (str, bytes)},
    **{("builtins", name): lambda value: Value(repr(value)) for name in ("NoneType", "bool")},
    ("builtins", "int"): lambda n: Value(
        int.__repr__(n) if int.bit_length(n) < 100 else "a large int", int.__hash__(n)
    ),
    ("builtins", "float"): lambda number: Value(float.__repr__(number)),
    ("builtins", "type"): lambda cls: Value(f"the class {name_of(cls)}", identity=id(cls)),
    ("builtins", "module"): lambda module: Value("a module", identity=id(module)),
    ("builtins", "function"): lambda function: Value("a function", identity=id(function)),
    ("builtins", "builtin_function_or_method"): lambda function: Value("a function", function.__name__),
    ("builtins", "method"): lambda method: Value("a method", (id(method.__self__), id(method.__func__))),
    ("itertools", "count"): lambda count: Value("a counter", hash(itertools.count.__repr__(count))),
    ("functools", LRU_CACHE.__name__): _cache,
    ("_thread", "lock"): lambda lock: Value("a lock that is held" if lock.locked() else "a lock"),
    ("_random", "Random"): _generator(lambda generator: hash(_random.Random.getstate(generator))),
    ("numpy.random.mtrand", "RandomState"): _generator(_numpy_generator),
    ("numpy.random", "RandomState"): _generator(_numpy_generator),
    ("numpy.random._generator", "Generator"): _generator(_numpy_generator),
    ("numpy.random", "Generator"): _generator(_numpy_generator),
    ("numpy", "ndarray"): _array,
    ("torch._C", "Generator"): _generator(_torch_generator),
    **dict.fromkeys((("torch._C", "TensorBase"), ("torch._C", "_TensorBase")), _tensor),
    **dict.fromkeys((("torch", "dtype"), ("torch", "device")), lambda value: Value(str(value))),
}


def _any_object(item: object) -> Value:
    return Value(_an(name_of(type(item))), identity=id(item))


def _member(member: object) -> Value:
    return Value(f"{name_of(type(member))}.{attributes(member).get('_name_')}")


#: By a class's id, because a metaclass may define `__hash__`. Each has its class, so that no id is used twice.
_known: dict[int, tuple[Callable[[Any], Value], list[tuple[str, Any]], type]] = {}


def _about(cls: type) -> tuple[Callable[[Any], Value], list[tuple[str, Any]], type]:
    """How to read the instances of a class, and their slots."""
    if id(cls) not in _known:
        readers = (_READERS.get((module_of(base), name_of(base))) for base in mro_of(cls))
        read = _member if type.__subclasscheck__(enum.Enum, cls) else next(filter(None, readers), _any_object)
        members = [member for base in mro_of(cls) for member in list(class_attributes(base).items())]
        slots = [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType]
        _known[id(cls)] = read, slots, cls
    return _known[id(cls)]


def value_of(item: object) -> Value:
    return _about(type(item))[0](item)


def in_words(before: Value, after: Value) -> str:
    if before.text != after.text:
        return f"{before.text} -> {after.text}"
    return f"{before.text}, {'changed' if before.identity == after.identity else 'now another'}"


def setting_in_words(before: object, after: object) -> str:
    """For two values of the state table, which has a stand-in for each object."""
    return in_words(*(Value(each.name, each) if type(each) is Identity else value_of(each) for each in (before, after)))


def _brief(item: object) -> Hashable:
    """For a key or a set's member, which can't change in place."""
    return tuple(map(_brief, item)) if type(item) is tuple else value_of(item)


def _step_to(key: object) -> Step:
    if type(key) is str and len(key) <= _LONGEST_KEY:
        return Step(f"[{key!r}]", key)
    if key is None or is_a(key, int) or is_a(key, float):
        return Step(f"[{value_of(key).text}]", key=_brief(key))
    return Step(f"[{name_of(key)}]" if is_a(key, type) else UNNAMED, key=_brief(key))


@functools.cache
def _attribute(name: str) -> Step:
    return Step(f".{name}", name)


def named(members: Any) -> Iterator[tuple[Step, object]]:
    """Of the dict of a module, a class or an instance. Python and pytest keep their own notes under the other names."""
    for name, value in list(members.items()):
        if type(name) is str and not (name.startswith(("@", "_abc_")) or (name[:2] == name[-2:] == "__")):
            yield _attribute(name), value


def parts_of(item: Any) -> Iterator[tuple[Step, object]]:
    cls = type(item)
    if is_a(item, type):
        yield from named(class_attributes(item))
    elif cls is FunctionType:
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                yield Step(f".<closure>.{name}", name), cell.cell_contents
        defaults = {"__defaults__": item.__defaults__, "__kwdefaults__": item.__kwdefaults__}
        yield from ((Step(f".{name}"), value) for name, value in defaults.items() if value)
        yield from named(item.__dict__)
    elif cls is classmethod or cls is staticmethod:
        yield Step(""), item.__func__
    elif cls is contextvars.ContextVar:
        yield Step(".get()"), item.get(None)
    elif is_a(item, _thread._local):
        yield from named(_thread._local.__getattribute__(item, "__dict__"))
    # Those that are left out here have no parts, or are compared by themselves.
    elif not any(is_a(item, each) for each in (ModuleType, enum.Enum, os._Environ, logging.Logger, logging.Manager)):
        yield from _items(item)
        yield from named(attributes(item))
        for name, slot in _about(cls)[1]:
            with contextlib.suppress(AttributeError):  # it is not set
                yield from named({name: slot.__get__(item)})


def _items(item: Any) -> Iterator[tuple[Step, object]]:
    if is_a(item, dict) and dict.__len__(item) <= _MOST_ITEMS:
        yield from ((_step_to(key), value) for key, value in list(dict.items(item)))
    for sequence in _SEQUENCES:
        if is_a(item, sequence) and sequence.__len__(item) <= _MOST_ITEMS:
            yield from ((Step(f"[{index}]"), value) for index, value in enumerate(list(sequence.__iter__(item))))
    if _about(type(item))[0] is _tensor:
        native = sys.modules["torch._C"]
        with native.DisableTorchFunction():
            is_leaf = native._TensorBase.is_leaf.__get__(item)  # to ask another for its gradient warns
            gradient = native._TensorBase.grad.__get__(item) if is_leaf else None
        yield _attribute("grad"), gradient
