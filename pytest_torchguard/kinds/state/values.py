"""Remembering a value that may be mutable, or may be one of a test's own objects."""

import enum
import functools
import os
import reprlib
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from pytest_torchguard.masking import masked

_SCALARS = (type(None), bool, int, str, bytes)


class _Short(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(masked(text), level)

    def repr_instance(self, value: object, level: int) -> str:
        text = masked(repr(value))
        return text if len(text) <= self.maxother else f"{text[: self.maxother]}..."


_short = _Short()
_short.maxstring = _short.maxother = 80


@dataclass(frozen=True)
class Identity:
    """Stands for an object, and does not keep it alive."""

    ids: tuple[int, ...]
    name: str
    place: str = field(default="", compare=False)

    def __repr__(self) -> str:
        return f"{self.name} ({self.place})" if self.place else self.name


def identity(value: Any) -> Identity:
    """It goes by the object's type alone, so that it runs no code of a mock."""
    cls = type(value)
    if cls is MethodType:  # each look-up of a method makes a new object
        function = identity(value.__func__)
        return Identity((id(value.__self__), *function.ids), function.name, function.place)
    if cls is functools.partial:
        function = identity(value.func)
        return Identity((id(value),), f"a partial of {function.name}", function.place)
    if cls is FunctionType:
        code = value.__code__
        name = value.__qualname__.rpartition("<locals>.")[2]
        return Identity((id(value),), name, f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}")
    if cls is BuiltinFunctionType or issubclass(cls, type):
        return Identity((id(value),), value.__name__)
    return Identity((id(value),), cls.__name__)


def comparable(value: Any) -> object:
    """A form of the value that stays as it is when the value is changed in place, and that `==` can compare."""
    cls: Any = type(value)
    if cls in _SCALARS or issubclass(cls, enum.Enum):
        return value
    if issubclass(cls, dict):
        return {comparable(key): comparable(item) for key, item in list(value.items())}
    if issubclass(cls, list):
        return list(map(comparable, value))
    if issubclass(cls, tuple):
        return tuple(map(comparable, value))
    if issubclass(cls, set | frozenset):
        return (set if issubclass(cls, set) else frozenset)(map(comparable, value))
    if hasattr(cls, "tolist"):  # a tensor or an array
        return value.tolist()
    if issubclass(cls, float) and value != value:
        return "nan"
    has_no_value = callable(value) or cls.__eq__ is object.__eq__
    return identity(value) if has_no_value and not _is_constant(cls) else value


def _is_constant(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("torch", "dtype")


def copied(value: Any) -> Any:
    """A copy of nested lists, dicts and sets, with the same objects in them."""
    cls = type(value)
    if issubclass(cls, dict):
        copy = value.copy()
        for key, item in list(value.items()):
            copy[key] = copied(item)
        return copy
    if cls in (list, tuple):
        return cls(map(copied, value))
    return set(value) if cls is set else value


def changed_briefly(before: Any, after: Any) -> str:
    """The wording for values that may be long. Of a long collection, it shows only the items that differ."""
    old, new = _short.repr(before), _short.repr(after)
    if type(before) is type(after) and isinstance(before, list | dict | set) and "..." in old + new:
        lost, gained = _only_in(before, after), _only_in(after, before)
        parts = [f"{verb} {_short.repr(items)}" for verb, items in (("lost", lost), ("gained", gained)) if items]
        if parts:
            return f"has {' and '.join(parts)}, and was not put back"
    return f"was changed from {old} to {'another ' if old == new else ''}{new} and not put back"


def _only_in(first: Any, second: Any) -> object:
    if isinstance(first, dict):
        return {key: item for key, item in first.items() if (key, item) not in second.items()}
    return [item for item in first if item not in second]
