"""A bounded, breadth-first walk over references, which runs none of the user's code."""

import collections
import functools
import gc
import itertools
import logging
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_torchguard.tracking.handles import Reader, Readers, attributes, class_attributes, is_handle
from pytest_torchguard.tracking.tensors import GRAPH, HiddenReferences, hidden_references, is_part_of_compiler

Expander = Callable[[Any], Iterable[object]]

# The walk does not enter these: from pytest's objects it would reach every test and fixture of the run.
_OPAQUE_PACKAGES = ("_pytest", "pluggy", "xdist", "execnet", "pytest_torchguard")
#: How many objects a search for what given roots hold visits at most.
MOST_STEPS = 500_000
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


def _in_logger(logger: logging.Logger) -> Iterable[object]:
    """Not its parent or its manager, which lead to the handlers of every other logger."""
    return [value for name, value in list(attributes(logger).items()) if name not in ("parent", "manager")]


def _in_array(array: object) -> Iterable[object]:
    """NumPy hides from the collector what an array is a view of."""
    return [*gc.get_referents(array), sys.modules["numpy"].ndarray.base.__get__(array)]


class _Hidden(NamedTuple):
    """An object that a walk has reached by a tensor's hidden reference."""

    #: Many are made as they are read. They are kept alive, so that no id is used twice.
    value: object
    #: If the user has no name for it, the last object on the way that has one. A graph can be very deep.
    shown_as: object | None


def _with_hidden(
    read: HiddenReferences, noted: dict[int, _Hidden], met: Collection[int], item: object
) -> Iterator[object]:
    # A generator, so that nothing is read unless the walk gets this far.
    shown_as = noted[id(item)].shown_as if id(item) in noted else None
    for name, value in read(item):
        if value is not None and id(value) not in met:
            noted[id(value)] = _Hidden(value, item if shown_as is None and not name else shown_as)
            yield value
    yield from gc.get_referents(item)


class Walk:
    """It never enters a module, a module's globals, pytest's own objects, or those of torch's compiler."""

    def __init__(self, wanted: Collection[Hashable], limit: int, *, class_data: bool) -> None:
        """`limit` counts objects and not seconds, so that a busy machine changes no verdict."""
        self._wanted = wanted
        self._class_data = class_data
        self._readers = Readers()
        self._plans: dict[int, tuple[Reader | None, Expander]] = {}
        self.limit = limit
        #: How many more objects it may visit.
        self.steps_left = limit
        #: Whether it stopped with objects still to visit. What it has not found may then be there all the same.
        self.gave_up = False
        #: For each object met, the one through which it was first reached, and the others that refer to it.
        self.parents: dict[int, object] = {}
        self.other_parents: dict[int, list[object]] = collections.defaultdict(list)
        self._wants_memory = any(is_handle(handle, "address", "storage") for handle in wanted)
        self._hidden: dict[int, _Hidden] = {}

    def expander(self, cls: type) -> Expander:
        """How to list what an object of this type refers to.

        The result must not refer to the walk. That cycle would keep all that the walk has met until a collection.
        """
        module = class_attributes(cls).get("__module__")
        if type.__subclasscheck__(type, cls):
            return _in_class if self._class_data else _methods
        if cls is FunctionType:
            return _in_function
        if cls is dict:
            return _in_dict
        if cls is CodeType or type.__subclasscheck__(ModuleType, cls):
            return _nothing
        if type(module) is str and module.partition(".")[0] in _OPAQUE_PACKAGES:
            return _nothing
        if type(module) is str and is_part_of_compiler(cls, module):
            return _nothing
        if self._wants_memory and (hidden := hidden_references(cls)):
            return functools.partial(_with_hidden, hidden, self._hidden, self.parents)
        if type.__subclasscheck__(logging.Logger, cls):
            return _in_logger
        array = attributes(sys.modules.get("numpy")).get("ndarray")
        if type(array) is type and type.__subclasscheck__(array, cls):
            return _in_array
        return gc.get_referents

    def _plan(self, cls: type) -> tuple[Reader | None, Expander]:
        plan = self._plans[id(cls)] = self._readers.learn(cls), self.expander(cls)
        return plan

    def matches(self, roots: Iterable[object]) -> Iterator[tuple[Any, object]]:
        """Each wanted handle with the object that has it, the nearest to a root first."""
        wanted, parents, plans = self._wanted, self.parents, self._plans
        atoms_matter = any(is_handle(handle, "number", "name") for handle in wanted)
        skipped = () if atoms_matter else _ATOMS
        # gc.get_referents gives a list's items last first, so the newest, which is the likely leak, is found at once.
        queue: collections.deque[tuple[object, Iterable[object]]] = collections.deque([(None, roots)])
        while queue:
            parent, children = queue.popleft()
            for item in children:
                if id(type(item)) in skipped:
                    continue
                if id(item) in parents:
                    self.other_parents[id(item)].append(parent)
                    continue
                if self.steps_left == 0:
                    self.gave_up = True
                    return
                self.steps_left -= 1
                parents[id(item)] = parent
                read, expand = plans.get(id(type(item))) or self._plan(type(item))
                if id(item) in wanted:
                    yield id(item), item
                # An autograd graph alone does not count: the tensor must itself be on memory that is wanted.
                if read is not None and (found := [handle for handle in read(item) if handle in wanted]) != [GRAPH]:
                    yield from ((handle, item) for handle in found)
                queue.append((item, expand(item)))

    def chain_to(self, item: object) -> list[object]:
        """The objects through which the walk reached this one, from a root to the object itself.

        It ends early where it enters an autograd graph, or anything else that the user has no name for.
        """
        chain = [item]
        while (parent := self.parents[id(chain[-1])]) is not None:
            hidden = self._hidden.get(id(chain[-1]))
            if hidden and hidden.shown_as is not None:
                chain = [hidden.shown_as]
            else:
                chain.append(parent)
        return chain[::-1]

    def outermost_tensor(self, tensor: object) -> object:
        """The tensor on which this one hangs, as a gradient or in a graph, or else this one."""
        chain = self.chain_to(tensor)
        return list(itertools.takewhile(lambda link: id(link) not in self._hidden, chain))[-1]

    def reached(self, roots: Iterable[object]) -> set[Hashable]:
        """Which of the wanted handles the roots hold."""
        found: set[Hashable] = set()
        for handle, _ in self.matches(roots) if self._wanted else ():
            found.add(handle)
            if len(found) == len(self._wanted):
                break
        return found


def reached(roots: Iterable[object], wanted: Collection[Hashable], limit: int = MOST_STEPS) -> set[Hashable]:
    return Walk(wanted, limit, class_data=False).reached(roots)


class WalkFromModules(Walk):
    """It enters only some modules' classes. Any other class would lead on into the whole of its library."""

    def __init__(self, wanted: Collection[Hashable], limit: int, enters: Callable[[str], bool]) -> None:
        super().__init__(wanted, limit, class_data=True)
        self._enters = enters

    def expander(self, cls: type) -> Expander:
        if type.__subclasscheck__(type, cls):
            return functools.partial(_in_class_of, self._enters)
        return super().expander(cls)


def _in_class_of(enters: Callable[[str], bool], cls: type) -> Iterable[object]:
    module = class_attributes(cls).get("__module__")
    return _in_class(cls) if type(module) is str and enters(module) else ()
