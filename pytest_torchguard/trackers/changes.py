"""Following process-wide settings, so that each change is blamed once, on the owner that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pytest_torchguard.trackers.base import Facts, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.scene import Scene


class Setting:
    def __init__(self, kind: str, name: str, title: str, read: Callable[[], object], initial: object) -> None:
        self.kind = kind
        self.name = name
        self.title = title
        self.read = read
        self.value = self._initial = initial
        #: Where the setter was last called, if it is patched.
        self.set_at: Birth | None = None
        self._changes: list[Change] = []

    def watch_setter(self, scene: Scene, target: Any, name: str) -> None:
        def note(*args: object, **kwargs: object) -> None:
            self.set_at = scene.birth()

        scene.patches.after(self.kind, target, name, note)

    def changed_to(self, value: object, scene: Scene) -> Iterator[Change]:
        before, self.value = self.value, value
        self._changes = [change for change in self._changes if change.birth.tenure.open]
        set_at, self.set_at = self.set_at, None
        for change in self._changes:
            if change.birth.tenure is scene.current:
                change.after = value  # a fixture putting it back, for one
                return
        # Going back to the first value repairs someone else's change.
        if value != self._initial:
            stack = set_at.stack if set_at and set_at.tenure is scene.current else ()
            self._changes.append(Change(self, before, value, Birth(scene.current, stack)))
            yield self._changes[-1]


class Change(Suspect):
    held = False

    def __init__(self, setting: Setting, before: object, after: object, birth: Birth) -> None:
        self._setting = setting
        self._before = before
        self.after = after
        self.kind = setting.kind
        self.birth = birth

    def alive(self) -> bool:
        return self._before != self.after and self._setting.read() == self.after

    def describe(self) -> Facts:
        setting = self._setting
        summary = f"{setting.title} was changed from {self._before} to {self.after} and not put back"
        doubt = "it leaks no resource, but later tests run with it" if self.kind == "state" else ""
        return Facts(setting.name, setting.name, summary=summary, doubt=doubt)


def poll_settings(settings: list[Setting], scene: Scene) -> list[Suspect]:
    changes: list[Suspect] = []
    for setting in settings:
        value = setting.read()
        if value != setting.value:
            changes += setting.changed_to(value, scene)
    return changes
