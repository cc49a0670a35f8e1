"""A bounded, breadth-first walk over references, which runs none of the user's code."""

import collections
import gc
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.handles import Reader, Readers, class_attributes, is_handle
from pytest_torchguard.tracking.tensors import GRAPH

Expander = Callable[[Any], Iterable[object]]

# The walk does not enter these: from pytest's objects it would reach every test and fixture of the run.
_OPAQUE_PACKAGES = ("_pytest", "pluggy", "xdist", "execnet", "pytest_torchguard")
_ATOMS = {id(cls) for cls in (int, str, float, bytes, bool, type(None))}


def is_a(item: object, base: type) -> bool:
    """`isinstance`, without asking the object for its `__class__`."""
    return type.__subclasscheck__(base, type(item))


def _nothing(item: object) -> Iterable[object]:
    return ()


def _in_function(function: FunctionType) -> Iterable[object]:
    return function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__


def _in_dict(mapping: dict[Any, Any]) -> Iterable[object]:
    is_a_modules_globals = "__builtins__" in mapping or "__loader__" in mapping
    return () if is_a_modules_globals else gc.get_referents(mapping)


def _in_class(cls: type) -> Iterable[object]:
    return list(class_attributes(cls).values())


def _methods(cls: type) -> Iterable[object]:
    return [value for value in list(class_attributes(cls).values()) if type(value) is FunctionType]


class Walk:
    """It never enters a module, a module's globals, or pytest's own objects."""

    def __init__(self, wanted: Collection[Hashable], *, class_data: bool) -> None:
        self._wanted = wanted
        self._class_data = class_data
        self._readers = Readers()
        self._plans: dict[int, tuple[Reader | None, Expander]] = {}
        #: For each object met, the one through which it was first reached.
        self.parents: dict[int, object] = {}

    def _plan(self, cls: type) -> tuple[Reader | None, Expander]:
        module = class_attributes(cls).get("__module__")
        expand: Expander = gc.get_referents
        if type.__subclasscheck__(type, cls):
            expand = _in_class if self._class_data else _methods
        elif cls is FunctionType:
            expand = _in_function
        elif cls is dict:
            expand = _in_dict
        elif cls is CodeType or type.__subclasscheck__(ModuleType, cls):
            expand = _nothing
        elif type(module) is str and module.partition(".")[0] in _OPAQUE_PACKAGES:
            expand = _nothing
        plan = self._plans[id(cls)] = self._readers.learn(cls), expand
        return plan

    def matches(self, roots: Iterable[object], limit: int, seconds: float = 1e9) -> Iterator[tuple[Any, object]]:
        """Each wanted handle with the object that has it, the nearest to a root first."""
        wanted, parents, plans = self._wanted, self.parents, self._plans
        atoms_matter = any(is_handle(handle, "number", "name") for handle in wanted)
        skipped = () if atoms_matter else _ATOMS
        # gc.get_referents gives a list's items last first, so the newest, which is the likely leak, is found at once.
        queue: collections.deque[tuple[object, Iterable[object]]] = collections.deque([(None, roots)])
        deadline, steps = unmocked.monotonic() + seconds, 0
        while queue:
            parent, children = queue.popleft()
            for item in children:
                if id(type(item)) in skipped or id(item) in parents:
                    continue
                if steps == limit or (steps % 1024 == 0 and unmocked.monotonic() > deadline):
                    return
                steps, parents[id(item)] = steps + 1, parent
                read, expand = plans.get(id(type(item))) or self._plan(type(item))
                if id(item) in wanted:
                    yield id(item), item
                # An autograd graph alone does not count: the tensor must itself be on memory that is wanted.
                if read is not None and (found := [handle for handle in read(item) if handle in wanted]) != [GRAPH]:
                    yield from ((handle, item) for handle in found)
                queue.append((item, expand(item)))


def reached(roots: Iterable[object], wanted: Collection[Hashable], limit: int = 500_000) -> set[Hashable]:
    """Which of these handles the roots hold. Bounded by count, so that a busy machine changes no verdict."""
    found: set[Hashable] = set()
    for handle, _ in Walk(wanted, class_data=False).matches(roots, limit) if wanted else ():
        found.add(handle)
        if len(found) == len(wanted):
            break
    return found
