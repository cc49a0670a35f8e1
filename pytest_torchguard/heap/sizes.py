"""How much host memory an object holds, with all that it leads to. It runs none of the user's code."""

import builtins
import collections
import contextlib
import itertools
import mmap
import sys
import types
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import (
    NATIVE_METHOD_TYPES,
    attributes,
    class_attributes,
    is_a,
    mro_of,
    name_of,
    package_of,
)
from pytest_torchguard.heap.tensors import MEMORY, hidden_references, host_data, tensor_readers
from pytest_torchguard.heap.walk import Expander, Walk

#: A container with more items than this is measured by a sample. The second is for once a holder has cost a lot.
_MOST_ITEMS, _FEWEST_ITEMS = 4000, 40
#: In objects visited for one holder: what is a lot, and where the walk gives up.
_MANY_OBJECTS, _MOST_OBJECTS = 20_000, 200_000
#: An object of this many bytes is remembered, so that the next walk can tell it from a new one.
_LARGE = 64 << 10
#: About what torch allocates for a tensor or an autograd node, besides its data.
_TORCH_OBJECT = 550
# The shm tracker puts a subclass in its place.
_MMAP = mmap.mmap.__mro__[-2]
_PYTHONS_OWN = frozenset(id(each) for module in (builtins, types) for each in vars(module).values())


class _Plan(NamedTuple):
    """How to measure the objects of one class."""

    #: "tensor", "array" or "object".
    sort: str
    own_size: Callable[[Any], int]
    expand: Expander
    #: Gives the address and the size of the data that several objects may share.
    data: Callable[[Any], tuple[int, int, bool] | None] | None
    #: Whether it is an extension's class that does not tell its size.
    is_opaque: bool


@dataclass
class Measured:
    #: In bytes, by sort.
    sizes: collections.Counter[str] = field(default_factory=collections.Counter)
    #: The address and size of each large object, and the largest object that is not among those already known.
    large: set[tuple[int, int]] = field(default_factory=set)
    largest: object = None
    #: How many objects may hold more than they tell, and one of them.
    opaque_count: float = 0
    opaque: object = None
    #: A tensor or an array for each mapping that has one.
    mapped: dict[Any, object] = field(default_factory=dict)


class SizeWalk:
    """One walk. What several holders lead to counts only for the first."""

    def __init__(
        self, classes_of: Callable[[str], bool], mapping_at: Callable[[int], Hashable] = lambda address: None
    ) -> None:
        """Data for which `mapping_at` has an answer is a file's, and does not count."""
        self._walk = Walk([(MEMORY[0], 0)], classes_of)
        self._mapping_at = mapping_at
        self._plans: dict[int, _Plan] = {}
        #: By id: each object met, and the one through which it was reached.
        self._met: dict[int, tuple[object, object]] = {}
        #: By address: by how much the data was overrated, if a second object turns out to share it.
        self._surplus: dict[int, float] = {}
        #: The ids of the classes of which some objects have stood for others.
        self.sampled: set[int] = set()

    @property
    def visited(self) -> int:
        return len(self._met)

    def measure(
        self,
        roots: Iterable[object],
        known: Container[tuple[int, int]] = (),
        enters: Callable[[object], bool] | None = None,
    ) -> Measured:
        """It goes level by level. What an item of a sample leads to stands for many, unless another leads there too."""
        result, met, start, largest = Measured(), self._met, len(self._met), 0.0
        # By id: for how many objects each stands, and the item of a sample because of which it does.
        following = {
            id(root): (1.0, 0) for root in roots if id(root) not in met and met.setdefault(id(root), (root, None))
        }
        while following and (enters or len(met) - start < _MOST_OBJECTS):
            level, following = following, {}
            for key, (weight, sampled) in level.items():
                item = met[key][0]
                plan = self._plans.get(id(type(item))) or self._plan(type(item))
                address, data_size = self._data_of(item, plan, weight, result) if plan.data else (key, 0)
                size = plan.own_size(item) + data_size
                result.sizes[plan.sort] += int(size * weight)
                if size >= _LARGE:
                    result.large.add((address, size))
                if size * weight >= largest and (address, size) not in known:
                    largest, result.largest = size * weight, item
                if weight > 1:
                    self.sampled.add(id(type(item)))
                if plan.is_opaque:
                    result.opaque_count, result.opaque = result.opaque_count + weight, item
                most = _MOST_ITEMS if len(met) - start < _MANY_OBJECTS else _FEWEST_ITEMS
                for inner, share in _sample(item if type(item) is list else list(plan.expand(item)), most):
                    if (inner_key := id(inner)) not in met and (enters is None or enters(inner)):
                        met[inner_key] = inner, item
                        following[inner_key] = weight * share, inner_key if share > 1 else sampled
                    elif inner_key in following and following[inner_key][1] != sampled:
                        following[inner_key] = 1, 0
        if following:  # what the walk has given up on is of unknown size too
            result.opaque_count, result.opaque = result.opaque_count + len(following), met[next(iter(following))][0]
        return result

    def _data_of(self, item: object, plan: _Plan, weight: float, result: Measured) -> tuple[int, int]:
        """Its address, and how much of it counts."""
        if (data := plan.data and plan.data(item)) is None:
            return id(item), 0
        address, size, is_shared = data
        if (mapping := self._mapping_at(address)) is not None:
            result.mapped.setdefault(mapping, item)
        elif address in self._surplus:
            result.sizes[plan.sort] -= int(self._surplus[address])
            self._surplus[address] = 0
        elif not is_shared:
            self._surplus[address] = size * (weight - 1)
            return address, size
        return address, 0

    def chain_to(self, item: object) -> list[object]:
        """From a root to the item, or to the first tensor or array on the way: the user has no name for the rest."""
        chain = [item]
        while (parent := self._met[id(chain[-1])][1]) is not None:
            chain = [parent] if self._plans[id(type(parent))].data else [*chain, parent]
        return chain[::-1]

    def _plan(self, cls: type) -> _Plan:
        expand, array = self._walk.expander(cls), attributes(sys.modules.get("numpy")).get("ndarray")
        if any(type.__subclasscheck__(base, cls) for base, _ in tensor_readers()):
            plan = _Plan("tensor", lambda item: _TORCH_OBJECT, expand, host_data, False)
        elif hidden_references(cls):
            plan = _Plan("tensor", lambda item: _TORCH_OBJECT, expand, None, False)
        elif type(array) is type and type.__subclasscheck__(array, cls):
            plan = _Plan("array", object.__sizeof__, expand, array_data, False)
        else:
            # One that is written in Python would be the user's code. pyarrow's counts its buffers.
            bases = mro_of(cls)
            methods = (class_attributes(base).get("__sizeof__") for base in bases)
            method = next(each for each in methods if type(each).__name__ in NATIVE_METHOD_TYPES)
            is_opaque = method is object.__sizeof__ and any(map(_is_an_extensions, bases))
            plan = _Plan("object", _size_by(method), expand, None, is_opaque)
        self._plans[id(cls)] = plan
        return plan


def _sample(items: list[object], most: int) -> Iterator[tuple[object, float]]:
    """Each with how many items it stands for. Both ends are taken in full, since new items are likely there."""
    if len(items) <= most:
        return zip(items[:], itertools.repeat(1))
    end = most // 4
    middle = items[end : -end : (len(items) // (2 * end)) | 1]  # an odd step, as a dict's keys and values take turns
    share = (len(items) - 2 * end) / len(middle)
    return iter([*((item, 1) for item in items[:end] + items[-end:]), *((item, share) for item in middle)])


def _size_by(method: Any) -> Callable[[Any], int]:
    def own_size(item: object) -> int:
        with contextlib.suppress(Exception):  # a native object may have been closed
            return int(method(item))
        return 0

    return method if id(getattr(method, "__objclass__", None)) in _PYTHONS_OWN else own_size


def array_data(array: Any) -> tuple[int, int, bool] | None:
    """As `host_data` is for a tensor. None for a view, whose base is measured by itself."""
    ndarray = sys.modules["numpy"].ndarray
    base = ndarray.base.__get__(array)
    if is_a(base, ndarray) or not ndarray.flags.__get__(array).forc:  # as_strided() may claim any size
        return None
    address = ndarray.__array_interface__.__get__(array)["data"][0]
    return address, ndarray.nbytes.__get__(array), is_a(base, _MMAP) or is_a(base, memoryview)


def _is_an_extensions(cls: type) -> bool:
    """Many an extension's class claims to be of `builtins`, as Pillow's does. Python's own are in lower case there."""
    package = package_of(cls)
    claims_builtins = package == "builtins" and name_of(cls)[:1].isupper()
    if id(cls) in _PYTHONS_OWN or not (claims_builtins or package not in (*sys.stdlib_module_names, "torch", "numpy")):
        return False
    return any(type(member).__name__ in NATIVE_METHOD_TYPES for member in class_attributes(cls).values())
