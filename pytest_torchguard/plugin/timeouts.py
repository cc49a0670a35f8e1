"""Keeping our waiting off pytest-timeout's clock."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_torchguard.system.unmocked import unmocked


class Timeouts:
    def __init__(self) -> None:
        self._running: tuple[pytest.Item, Any, float] | None = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        self._running = item, settings, unmocked.monotonic() + settings.timeout

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._running = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if self._running is None or (left := self._running[2] - unmocked.monotonic()) <= 0:
            yield
            return
        item, settings, _ = self._running
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            # A moment more, or the timer might go off in pytest's own code before it is cancelled.
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings._replace(timeout=left + 0.1))
