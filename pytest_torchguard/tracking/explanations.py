"""Explaining an error that a leak causes in a later test, from what is remembered of who created what."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from pytest_torchguard.model import counted, grouped, in_bytes
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Tracked

T = TypeVar("T", bound=Tracked)
#: How many causes an explanation names at most.
MOST_CAUSES = 3


class Failure:
    def __init__(self, text: str, known: list[Tracked], context: TrackerContext) -> None:
        #: The text of the error.
        self.text = text
        self._known = known
        #: The scope of the test that has failed.
        self.scope = context.current
        self._context = context

    def past(self, cls: type[T]) -> list[T]:
        """All that is remembered of this class, the latest first."""
        return [item for item in reversed(self._known) if isinstance(item, cls)]

    def alive(self, cls: type[T]) -> list[T]:
        items = self.past(cls)
        alive = set(self._context.alive(items))
        return [item for item in items if item in alive]

    def owner_of(self, item: Tracked) -> str:
        owner = item.creation.scope.owner
        if owner == self._context.current.owner:
            return "this test"
        if owner.type == "collection":
            return owner.name if item.creation.scope.is_import else f"the import of {owner.name}"
        return owner.name if owner.type == "test" else f"{owner.type} {owner.name}"

    def line_of(self, item: Tracked) -> str:
        return str(self._context.sources.origin(item.creation.stack) or "")

    def owner_and_line(self, item: Tracked) -> str:
        line = self.line_of(item)
        return self.owner_of(item) + (f", at {line}" if line else "")

    def biggest_owners(self, kinds: tuple[str, ...], noun: str, *, by_size: bool = False) -> Iterator[str]:
        """A line for each of the owners that hold the most of these kinds."""
        holdings = grouped(self._context.alive(item for item in self._known if item.kind in kinds), self.owner_of)

        def size(items: list[Tracked]) -> int:
            return sum(item.describe().size for item in items) if by_size else 0

        for held in sorted(holdings.values(), key=lambda held: (size(held), len(held)), reverse=True)[:MOST_CAUSES]:
            line = collections.Counter(map(self.line_of, held)).most_common(1)[0][0]
            amount = counted(len(held), noun) + (f" ({in_bytes(size(held))})" if size(held) else "")
            yield f"{self.owner_of(held[0])} holds {amount}" + (f", most from {line}." if line else ".")


class Explanation(NamedTuple):
    #: A regular expression for the text of the error.
    pattern: str
    #: The first line says what the error means, and the others name its cause.
    lines: Callable[[Failure], Iterable[str]]
    #: The error also matches if it is of one of these types, and has passed through a function of this name.
    raised_in: tuple[str, tuple[type[BaseException], ...]] = ("", ())
