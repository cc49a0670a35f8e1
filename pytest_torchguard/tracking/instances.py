"""Picking the objects of some classes out of millions, without running Python code for any of them."""

import itertools
from collections.abc import Iterator
from typing import Any


def class_ids(*bases: type) -> set[int]:
    """The ids of these classes and their subclasses. Ids, because a metaclass may define `__hash__`."""
    return {*map(id, bases), *(each for base in bases for each in class_ids(*type.__subclasses__(base)))}


def instances(objects: list[Any], *bases: type) -> Iterator[Any]:
    return itertools.compress(objects, map(class_ids(*bases).__contains__, map(id, map(type, objects))))
