"""When a leak is the failure that stops the run, as under `-x`.

pytest tears down all fixtures with a test whose failure stops the run, and reports their errors with it. A leak is
known too late for that, and an error in a teardown that is left to the session's end would be a raw traceback.
"""

from __future__ import annotations

import contextlib

import pytest

from pytest_torchguard.plugin.internals import tear_down_to


class LastTeardown:
    def __init__(self) -> None:
        self._item: pytest.Item | None = None

    def finding_has_failed(self, item: pytest.Item) -> None:
        self._item = item
        if not item.config.pluginmanager.is_registered(self):  # not sooner, because a clean run needs no such hook
            item.config.pluginmanager.register(self)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        item, self._item = self._item, None
        if item is None or not (item.session.shouldfail or item.session.shouldstop):
            return
        capture = item.config.pluginmanager.get_plugin("capturemanager")
        with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
            ends_the_run = KeyboardInterrupt, pytest.exit.Exception
            call = pytest.CallInfo.from_call(lambda: tear_down_to(item.session, None), "teardown", ends_the_run)
        if call.excinfo:
            item.ihook.pytest_runtest_logreport(report=pytest.TestReport.from_item_and_call(item, call))
