"""Writing a chain of references as the expression that a user would type, such as `CACHE['train'].file`."""

import collections
import contextlib
import functools
import inspect
import itertools
from collections.abc import Container, Iterable, Iterator
from types import FrameType, FunctionType, GeneratorType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import attributes, class_attributes, is_a, mro_of, name_of
from pytest_torchguard.heap.tensors import hidden_references

LRU_CACHE = type(functools.cache(len))
_SAFE_GETTERS = ("__traceback__", "__cause__", "__context__", "args", "tb_next", "__self__", "base", "obj")


class Step(NamedTuple):
    """One reference on a path."""

    text: str
    source: Any
    target: object

    @property
    def name(self) -> str:
        """The variable or attribute that it follows, or "" if it follows something else."""
        name = self.text.rpartition(".")[2]
        return name if name.isidentifier() else ""


class ReferencePath(NamedTuple):
    text: str
    #: Its start, up to the first container or cache on it. Clearing that lets go of the rest.
    container: str
    #: The function on the path whose `lru_cache` keeps the object, if there is one.
    cache: str | None = None


def reference_path(root: str, steps: Iterable[Step]) -> ReferencePath:
    text, container, cache = root, None, None
    for step in steps:
        if type(step.source) is LRU_CACHE and not step.name:
            cache = cache or text
        if cache or (is_container(step.source) and not step.name):
            container = container or text
        text += step.text
    return ReferencePath(text, container or text, cache)


def is_container(item: object) -> bool:
    return any(is_a(item, cls) for cls in (dict, list, set, collections.deque, LRU_CACHE))


def follow(chain: list[object]) -> Iterator[Step]:
    """The steps that lead from the chain's first object to its last."""
    index = 0
    while index < len(chain) - 1:
        # The walk may have passed through a dict, tuple or cell that the user never names.
        ahead = {id(item): distance for distance, item in enumerate(chain[index + 1 : index + 4], 1)}
        steps = ((ahead[id(value)], step) for step, value in _steps(chain[index], ahead) if id(value) in ahead)
        distance, step = max(steps, key=lambda found: found[0], default=(1, ""))
        if type(chain[index]) is LRU_CACHE and not step:
            step, distance = "(...)", 2 if type(chain[index + 1]) is dict and len(ahead) > 1 else 1
        step = step or f".<{name_of(type(chain[index + 1]))}>"
        yield Step(step, chain[index], chain[index + distance])
        index += distance


def _literal(key: object) -> str:
    if type(key) in (str, int, float, bool, bytes, type(None)):
        return repr(key)
    if type(key) is tuple:
        return f"({', '.join(map(_literal, key))}{',' if len(key) == 1 else ''})"
    return "..."


def _place_of_wanted(values: Iterable[object], wanted: Container[int]) -> int | None:
    """How many come before the first that is wanted. It runs no Python code for each of what may be millions."""
    return next(itertools.compress(itertools.count(), map(wanted.__contains__, map(id, values))), None)


def _steps(item: Any, wanted: Container[int]) -> Iterator[tuple[str, object]]:
    """Ways to name what this object refers to. Of a container's items, only the newest that is wanted."""
    if is_a(item, type):
        yield from ((f".{name}", value) for name, value in list(class_attributes(item).items()))
        return
    if is_a(item, dict) and (place := _place_of_wanted(reversed(dict.values(item)), wanted)) is not None:
        key, value = next(itertools.islice(reversed(dict.items(item)), place, None))
        yield f"[{_literal(key)}]", value
    for sequence in list, tuple, collections.deque:
        if is_a(item, sequence):
            values = list(sequence.__iter__(item))
            if (place := _place_of_wanted(reversed(values), wanted)) is not None:
                yield f"[{len(values) - 1 - place}]", values[-1 - place]
    if type(item) is FunctionType:
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f".<closure>.{name}", cell.cell_contents
        yield ".__defaults__", item.__defaults__
    if hidden := hidden_references(type(item)):
        yield from ((f".{name}", value) for name, value in hidden(item) if name)
    if type(item) is FrameType:
        yield from ((f".f_locals[{name!r}]", value) for name, value in list(item.f_locals.items()))
    if type(item) is GeneratorType:
        yield from ((f".<locals>.{name}", value) for name, value in inspect.getgeneratorlocals(item).items())
    yield from ((f".{name}", value) for name, value in list(attributes(item).items()) if type(name) is str)
    for base in mro_of(type(item)):
        for name, slot in class_attributes(base).items():
            if type(slot) is MemberDescriptorType or (type(slot) is GetSetDescriptorType and name in _SAFE_GETTERS):
                with contextlib.suppress(AttributeError):
                    yield f".{name}", slot.__get__(item)
