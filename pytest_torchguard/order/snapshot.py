"""Remembering what some variables reach, and finding later which paths have changed. It keeps no object alive."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import is_a, module_of
from pytest_torchguard.heap.walk import ATOMS
from pytest_torchguard.order.values import MISSING, UNNAMED, Step, Value, parts_of, value_of

Parts = Iterable[tuple[Step, object]]

#: With more keys added or removed than this, a dict's length says it better.
_MOST_KEYS = 3
# From pytest's objects the walk would reach every test of the run.
_NOT_ENTERED = ("_pytest", "pluggy", "xdist", "execnet", "pytest_torchguard", "typing")


@dataclass(slots=True)
class Node:
    value: Value
    class_id: int
    #: None if the object was not entered: it is plain, it has a node elsewhere, or the walk had reached a limit.
    parts: Nodes | None = None


Nodes = dict[Step, Node]


class Limits(NamedTuple):
    objects: int
    #: From a root's part to the furthest object.
    steps: int


class Difference(NamedTuple):
    steps: tuple[Step, ...]
    before: Value
    after: Value
    #: Whether it is another object with the same parts, which rarely matters.
    is_equal: bool = False


class Snapshots:
    def __init__(self, is_own: Callable[[str], bool]) -> None:
        """`is_own` tells the project's modules by their names. Only their classes are entered."""
        self._is_own = is_own
        self._entered: set[int] = set()

    def take(self, roots: list[Parts], limits: Limits) -> list[Nodes]:
        """The nearest first, so that each object gets its shortest path."""
        queue: collections.deque[tuple[object, Node, int]] = collections.deque()
        met = []  # some are made as they are read, and must keep their ids until the walk ends

        def note(parts: Parts, depth_left: int) -> Nodes:
            nodes = {}
            for step, part in parts:
                met.append(part)
                nodes[step] = Node(value_of(part), id(type(part)))
                if depth_left and id(type(part)) not in ATOMS:
                    queue.append((part, nodes[step], depth_left))
            return nodes

        taken = [note(parts, limits.steps) for parts in roots]
        while queue and len(met) < limits.objects:
            item, node, depth_left = queue.popleft()
            if id(item) not in self._entered and self._may_enter(item):
                self._entered.add(id(item))
                node.parts = note(parts_of(item), depth_left - 1)
        return taken

    def _may_enter(self, item: Any) -> bool:
        if is_a(item, type):
            return self._is_own(module_of(item))
        return module_of(type(item)).partition(".")[0] not in _NOT_ENTERED

    def differences(self, nodes: Nodes, parts: Parts, literals: Container[str]) -> Iterator[Difference]:
        """A new key of a dict may be a secret, so it is shown only if it is among the `literals`."""
        now = dict(parts)
        for step in {**nodes, **now}:
            if step not in now:
                yield Difference((step,), nodes[step].value, MISSING)
            elif step not in nodes:
                is_shown = step.name in literals or not step.text.startswith(("['", '["'))
                yield Difference((step if is_shown else Step(UNNAMED),), MISSING, value_of(now[step]))
            else:
                for each in self._inside(nodes[step], now[step], literals):
                    yield each._replace(steps=(step, *each.steps))

    def _inside(self, node: Node, item: object, literals: Container[str]) -> list[Difference]:
        """The object's own difference, unless those of its parts say more."""
        after = value_of(item)
        whole = [Difference((), node.value, after)] * (node.value != after)
        if node.parts is None or node.class_id != id(type(item)):
            return whole
        is_dict, is_own = is_a(item, dict), self._is_own(module_of(type(item)))
        if whole and not (is_dict or (is_own and after.text == node.value.text)):
            return whole
        # A library's objects keep what they have computed in new private attributes.
        may_cache = not (is_own or is_a(item, type))
        parts = [each for each in parts_of(item) if each[0] in node.parts or not (may_cache and each[0].is_private)]
        if is_dict and len(node.parts.keys() ^ dict(parts).keys()) > _MOST_KEYS:
            return [Difference((), node.value, after)]
        return list(self.differences(node.parts, parts, literals)) or [each._replace(is_equal=is_own) for each in whole]
