"""What an owner gains while it is being checked."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_torchguard.blame.leaks import Leak
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.tracking.tracked import Creation, OwnerScope, PartType, Tracked


class Meanwhile:
    def __init__(self, checked: list[Tracked], scope: OwnerScope, scopes: Scopes) -> None:
        self._scope = scope
        self._scopes = scopes
        self._checked = {item.creation for item in checked}
        self._at_first = set(scope.tracked)
        self._given: set[Tracked] = set()

    def _new(self) -> list[Tracked]:
        return [item for item in self._scope.tracked if item not in self._at_first and item not in self._given]

    def left_by_ended_threads(self, found: list[Leak]) -> list[Tracked]:
        """What a thread makes that is still running is left out, because that thread is the leak."""
        self._scopes.poll()
        running, left = {part.creation for leak in found for part in leak.group.parts}, []
        for item in self._new():
            makers = set(_threads_behind(item.creation))
            if item.holdable and makers & self._checked and not makers & running:
                left.append(item)
        self._given.update(left)
        return left

    def started(self, leak: Leak) -> bool:
        """Whether it is the successor of a thread that has ended. It may well end too, and leave another."""
        return leak.group.main_part in self._given and leak.group.main_part.part_type is PartType.THREAD

    def events(self, found: list[Leak]) -> list[Tracked]:
        """As of the last poll, and without those about an object that has its finding."""
        wholes = {leak.group.composite for leak in found} - {None}
        return [item for item in self._new() if not item.holdable and item.creation.composite not in wholes]


def _threads_behind(creation: Creation) -> Iterator[Creation]:
    while creation.thread:
        yield (creation := creation.thread)
