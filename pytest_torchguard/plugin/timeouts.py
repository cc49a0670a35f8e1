"""pytest-timeout's clock: our own work is not on it, and the user's code always is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.clock import Clock
from pytest_torchguard.tracking.context import collector_paused

#: Finalizers run inside a collection, which is our work. This is several times what it takes for each object.
_SECONDS_PER_OBJECT = 1e-6


class Timeouts(Clock):
    def __init__(self) -> None:
        #: The running test, its settings and its thread. They are kept when its timer is cancelled, as after a failure.
        self._test: tuple[pytest.Item, Any, int] | None = None
        #: None while no timer runs.
        self._deadline: float | None = None
        self._may_pause = True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        if self._test is None or self._test[0] is not item:
            self._test = item, settings, unmocked.get_ident()
        self._deadline = unmocked.monotonic() + settings.timeout

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._deadline = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._test and self._test[0] is not item:
            self._test = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        left = (self._deadline or 0) - unmocked.monotonic()
        if not (self._may_pause and left > 0 and self._is_tests_thread()):
            yield
            return
        with collector_paused():  # an automatic collection would run the user's finalizers with no limit
            self._cancel()
            try:
                yield
            finally:
                self._set(left)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        if self._test is None or self._deadline is not None or not self._is_tests_thread():
            yield
            return
        self._set(self._test[1].timeout + _SECONDS_PER_OBJECT * sys.getallocatedblocks())
        try:
            yield
        finally:
            self._cancel()

    @contextlib.contextmanager
    def unpausable(self) -> Iterator[None]:
        before, self._may_pause = self._may_pause, False
        try:
            yield
        finally:
            self._may_pause = before

    def _is_tests_thread(self) -> bool:
        return self._test is not None and self._test[2] == unmocked.get_ident()

    def _set(self, seconds: float) -> None:
        if self._test:
            item, settings, _ = self._test
            # A moment more, or the timer might go off in pytest's own code before it is cancelled.
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings._replace(timeout=seconds + 0.1))
            self._deadline = unmocked.monotonic() + seconds

    def _cancel(self) -> None:
        if self._test:
            self._test[0].config.hook.pytest_timeout_cancel_timer(item=self._test[0])
