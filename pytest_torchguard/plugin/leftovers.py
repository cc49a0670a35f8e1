"""What pytest and its plugins still hold of finished tests."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import PurePath

import pytest

from pytest_torchguard.blame.heap import is_a
from pytest_torchguard.blame.settling import Leftovers
from pytest_torchguard.plugin import internals
from pytest_torchguard.plugin.tracebacks import Tracebacks

_HOLD_NOTHING = (str, bytes, int, float, PurePath, pytest.FixtureRequest)


class PytestLeftovers(Leftovers):
    def __init__(
        self, tracebacks: Tracebacks, item: pytest.Item | None, live_fixtures: Collection[str], *, raised: bool
    ) -> None:
        self._tracebacks = tracebacks
        self._item = item
        self._live_fixtures = live_fixtures
        self.raised = raised

    def drop(self) -> None:
        self._tracebacks.drop_locals()
        if self._item is None:
            return
        # Other plugins may yet read these, so keep those that can't be the cause.
        arguments = getattr(self._item, "funcargs", None) or {}
        for name, value in list(arguments.items()):
            if name not in self._live_fixtures and not any(is_a(value, cls) for cls in _HOLD_NOTHING):
                arguments[name] = None
        for records in internals.captured_log_records(self._item):
            records.clear()

    def permanent(self) -> list[object]:
        callspec = getattr(self._item, "callspec", None)
        return list(callspec.params.values()) if callspec else []

    def instance(self) -> object:
        return self._item and internals.instance_of(self._item)

    def drop_instance(self) -> None:
        if self._item:
            internals.forget_instance(self._item)
