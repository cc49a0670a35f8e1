"""A breadth-first walk over references. It leaves large containers to the last, and can pass over mere data quickly."""

import collections
import functools
import gc
import itertools
import logging
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import Reader, Readers, attributes, class_attributes, is_a, is_handle
from pytest_torchguard.heap.tensors import GRAPH, MEMORY, HiddenReferences, hidden_references, is_part_of_compiler

Expander = Callable[[Any], Iterable[object]]
#: A wanted handle, and the object that has it.
Match = tuple[Any, object]

# The walk does not enter these: from pytest's objects it would reach every test and fixture of the run.
_OPAQUE_PACKAGES = ("_pytest", "pluggy", "xdist", "execnet", "pytest_torchguard")
#: How many of a container's newest references are followed at once, and how many of the others at a time.
NEWEST, _BATCH = 100, 1000
#: A batch that unfolds further than this is not mere data. It may have a cycle.
_DATA_DEPTH, _DATA_WIDTH = 8, 100 * _BATCH
ATOMS = frozenset(map(id, (int, str, float, bytes, bool, type(None))))
_HOLD_NOTHING = frozenset(map(id, (ModuleType, GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType)))
_BUILTIN_DATA = ATOMS.union(map(id, (list, tuple, dict, set, frozenset)))


def _nothing(item: object) -> Iterable[object]:
    return ()


def _in_function(function: FunctionType) -> Iterable[object]:
    return function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__


def _in_dict(mapping: dict[Any, Any]) -> Iterable[object]:
    is_a_modules_globals = "__builtins__" in mapping or "__loader__" in mapping
    return () if is_a_modules_globals else gc.get_referents(mapping)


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


def _class_ids(items: Iterable[object]) -> Iterator[int]:
    return map(id, map(type, items))


class Walk:
    """It never enters a module, a module's globals, pytest's own objects, or those of torch's compiler."""

    def __init__(self, wanted: Collection[Hashable], classes_of: Callable[[str], bool] | None = None) -> None:
        """It enters the classes of the modules that `classes_of` accepts. Any other would lead into a whole library.

        Without that it follows only the methods of a class, because its data belongs to none of its instances.
        """
        self._wanted = set(wanted)
        self._in_class = _methods if classes_of is None else functools.partial(_in_class_of, classes_of)
        self._readers = Readers(wanted)
        self._plans: dict[int, tuple[Reader | None, Expander]] = {}
        self._skipped = {key for key in ATOMS if key not in (id(int), id(str))}
        self._skipped.update(id(cls) for cls in (int, str) if self._readers.of(cls) is None)
        #: The wanted numbers and names that have not been met yet.
        self._atoms: set[Any] = {handle for handle in wanted if is_handle(handle, "number", "name")}
        #: Each container with the references that are still to be followed, and where in them to go on.
        self._large: collections.deque[tuple[object, list[object], int]] = collections.deque()
        self._passed_over: set[int] = set()
        self._hidden: dict[int, _Hidden] = {}
        #: How many more objects it may visit. No verdict may rest on a walk that has been limited.
        self.steps_left = math.inf
        #: For each object met, the one through which it was first reached, and the others that refer to it.
        self.parents: dict[int, object] = {}
        self.other_parents: dict[int, list[object]] = collections.defaultdict(list)

    def expander(self, cls: type) -> Expander:
        """How to list what an object of this type refers to.

        The result must not refer to the walk. That cycle would keep all that the walk has met until a collection.
        """
        module = class_attributes(cls).get("__module__")
        if type.__subclasscheck__(type, cls):
            return self._in_class
        if cls is FunctionType:
            return _in_function
        if cls is dict:
            return _in_dict
        if cls is CodeType or type.__subclasscheck__(ModuleType, cls):
            return _nothing
        if type(module) is str and (module.partition(".")[0] in _OPAQUE_PACKAGES or is_part_of_compiler(cls, module)):
            return _nothing
        if not self._readers.sorts.isdisjoint(MEMORY) and (hidden := hidden_references(cls)):
            return functools.partial(_with_hidden, hidden, self._hidden, self.parents)
        if type.__subclasscheck__(logging.Logger, cls):
            return _in_logger
        array = attributes(sys.modules.get("numpy")).get("ndarray")
        if type(array) is type and type.__subclasscheck__(array, cls):
            return _in_array
        return gc.get_referents

    def _plan(self, cls: type) -> tuple[Reader | None, Expander]:
        plan = self._plans[id(cls)] = self._readers.of(cls), self.expander(cls)
        return plan

    def matches(self, roots: Iterable[object]) -> Iterator[Match]:
        """All that the roots lead to, however much data they hold."""
        yield from self.nearby(roots)
        yield from self.in_large_containers()

    def nearby(self, roots: Iterable[object], through: object = None) -> Iterator[Match]:
        """The nearest to a root first. Of a large container it visits only the newest items, where a leak is likely."""
        wanted, parents, plans, skipped = self._wanted, self.parents, self._plans, self._skipped
        queue: collections.deque[tuple[object, Iterable[object]]] = collections.deque([(through, roots)])
        while queue:
            parent, children = queue.popleft()
            if self._passed_over and id(parents.get(id(parent))) in self._passed_over:
                continue
            for item in children:
                if id(type(item)) in skipped:
                    continue
                if id(item) in parents:
                    self.other_parents[id(item)].append(parent)
                    continue
                self.steps_left -= 1
                if self.steps_left < 0:
                    return
                parents[id(item)] = parent
                read, expand = plans.get(id(type(item))) or self._plan(type(item))
                if id(item) in wanted:
                    yield id(item), item
                # An autograd graph alone does not count: the tensor must itself be on memory that is wanted.
                if read is not None and (found := [handle for handle in read(item) if handle in wanted]) != [GRAPH]:
                    for handle in found:
                        self._atoms.discard(handle)
                        yield handle, item
                references = expand(item)
                if type(references) is list and len(references) > NEWEST:
                    references = self._newest(item, references)
                if references:
                    queue.append((item, references))

    def _newest(self, container: object, references: list[object]) -> list[object]:
        if not (is_a(container, list) or is_a(container, tuple)):  # the collector gives only those last first
            references.reverse()
        self._large.append((container, references, NEWEST))
        return references[:NEWEST]

    def in_large_containers(self) -> Iterator[Match]:
        """What `nearby` has left out."""
        while self._large and self.steps_left >= 0:
            container, references, start = self._large.popleft()
            if id(container) in self._passed_over or not (batch := references[start : start + _BATCH]):
                continue
            self._large.append((container, references, start + _BATCH))
            if self._is_mere_data(batch):
                self.steps_left -= len(batch)
            else:
                yield from self.nearby(batch, container)

    def _is_mere_data(self, items: list[Any]) -> bool:
        """Whether they lead to nothing that is wanted. It is many times quicker than a visit to each."""
        for _ in range(_DATA_DEPTH):
            classes = set(_class_ids(items))
            if not classes <= _BUILTIN_DATA:
                items = [item for item in items if id(item) not in self.parents]  # such as their class
                others = set(_class_ids(items)) - _BUILTIN_DATA
                if any(self._plans.get(key) != (None, gc.get_referents) for key in others):
                    return False
            if self._atoms and not {value for _, value in self._atoms}.isdisjoint(_atoms_among(items)):
                return False
            if classes <= ATOMS:
                return True
            if len(items) > _DATA_WIDTH or not self._wanted.isdisjoint(map(id, items)):
                return False
            items = gc.get_referents(*items)
        return False

    def pass_over(self, container: object) -> None:
        """Go no further into its items."""
        self._passed_over.add(id(container))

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


def _atoms_among(items: list[object]) -> Iterator[object]:
    return itertools.compress(items, map({id(int), id(str)}.__contains__, _class_ids(items)))


def _in_class_of(accepts: Callable[[str], bool], cls: type) -> Iterable[object]:
    module = class_attributes(cls).get("__module__")
    members = list(class_attributes(cls).values()) if type(module) is str and accepts(module) else []
    return list(filter(may_hold_something, members))


def may_hold_something(value: object) -> bool:
    """Most of what modules and classes have is functions and descriptors that don't."""
    if type(value) is FunctionType:
        return bool(value.__closure__ or value.__defaults__ or value.__kwdefaults__ or value.__dict__)
    return id(type(value)) not in _HOLD_NOTHING


def reached(roots: Iterable[object], wanted: Collection[Hashable]) -> set[Hashable]:
    """Which of the wanted handles the roots hold."""
    found: set[Hashable] = set()
    for handle, _ in Walk(wanted).matches(roots) if wanted else ():
        found.add(handle)
        if len(found) == len(wanted):
            break
    return found
