"""Between the model's classes and what JSON can hold. Their annotations say what a stored value must look like."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from pytest_torchguard.policy.rules import quoted


def plain(value: Any) -> Any:
    if hasattr(value, "_asdict") or dataclasses.is_dataclass(value):
        fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
        return {name: plain(each) for name, each in fields.items()}
    if isinstance(value, (tuple, list, set)):
        return [plain(each) for each in (sorted(value) if isinstance(value, set) else value)]
    return value


@functools.cache
def reader(hint: Any) -> Callable[[Any], Any]:
    """A function that turns plain data into that type, or raises TypeError. It ignores fields that it does not know."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal:
        return lambda value: args[args.index(value)] if value in args else _refuse(value, " or ".join(map(repr, args)))
    if origin in (Union, types.UnionType):  # the model has only `X | None`
        read = reader(args[0])
        return lambda value: None if value is None else read(value)
    if origin is dict:
        read = reader(args[1])
        return lambda value: {key: read(each) for key, each in _checked(value, dict).items()}
    if origin is tuple and args[-1] is not ...:
        return lambda value: tuple(reader(arg)(each) for arg, each in zip(args, _checked(value, list), strict=True))
    if origin in (tuple, list, set):
        read = reader(args[0])
        return lambda value: origin(map(read, _checked(value, list)))
    if hint in (str, int, float, bool, dict):
        return lambda value: _checked(value, hint)
    readers = {name: reader(each) for name, each in get_type_hints(hint).items()}
    return lambda value: hint(
        **{name: readers[name](each) for name, each in _checked(value, dict).items() if name in readers}
    )


def _checked(value: Any, expected: type) -> Any:
    is_right = type(value) is expected or (expected is float and type(value) is int)
    return value if is_right else _refuse(value, expected.__name__)


def _refuse(value: object, expected: str) -> NoReturn:
    raise TypeError(f"expected {expected}, not {quoted(value)}")
