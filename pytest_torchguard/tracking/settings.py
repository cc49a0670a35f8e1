"""Following process-wide settings, so that each change is blamed once, on the owner that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked


class Setting:
    def __init__(self, kind: str, description: Description, read: Callable[[], object], initial: object) -> None:
        """The description's `noun` names the setting in the summary."""
        self.kind = kind
        self.description = description
        self.read = read
        self.value = self._initial = initial
        #: Where the setter was last called, if it is patched.
        self.set_at: Creation | None = None
        self._changes: list[Change] = []

    def watch_setter(self, context: TrackerContext, target: Any, name: str) -> None:
        def note(*args: object, **kwargs: object) -> None:
            self.set_at = context.creation()

        context.patches.after(self.kind, target, name, note)

    def changed_to(self, value: object, context: TrackerContext) -> Iterator[Change]:
        before, self.value = self.value, value
        self._changes = [change for change in self._changes if change.creation.scope.open]
        set_at, self.set_at = self.set_at, None
        for change in self._changes:
            if change.creation.scope is context.current:
                change.after = value  # for example, a fixture's teardown that puts the value back
                return
        # Whoever restores the initial value only repairs an earlier owner's change.
        if value != self._initial:
            stack = set_at.stack if set_at and set_at.scope is context.current else ()
            self._changes.append(Change(self, before, value, Creation(context.current, stack)))
            yield self._changes[-1]


class Change(Tracked):
    holdable = False

    def __init__(self, setting: Setting, before: object, after: object, creation: Creation) -> None:
        self._setting = setting
        self._before = before
        self.after = after
        self.kind = setting.kind
        self.creation = creation

    def alive(self) -> bool:
        return self._before != self.after and self._setting.read() == self.after

    def describe(self) -> Description:
        description = self._setting.description
        summary = f"{description.noun} was changed from {self._before} to {self.after} and not put back"
        return description._replace(summary=summary)


def poll_settings(settings: list[Setting], context: TrackerContext) -> list[Tracked]:
    changes: list[Tracked] = []
    for setting in settings:
        value = setting.read()
        if value != setting.value:
            changes += setting.changed_to(value, context)
    return changes
