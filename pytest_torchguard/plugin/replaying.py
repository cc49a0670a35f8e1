"""Inside a replay: running just the tests that were asked for."""

import argparse
import os
from collections.abc import Generator
from typing import Any

import pytest

from pytest_torchguard.model import TestRecord, file_of, without_group
from pytest_torchguard.order.endings import ending_of
from pytest_torchguard.plugin.internals import forget_instance, tear_down_to
from pytest_torchguard.plugin.invocation import files_of
from pytest_torchguard.plugin.progress import reason_and_text
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.replay.requests import Collected, ReplayRequest
from pytest_torchguard.system.log import Mailbox

#: The values that options have inside a replay, so that it runs plainly and has little to put back.
_NEUTRAL: dict[str, object] = {
    # pytest
    **dict.fromkeys(("xmlpath", "basetemp", "pastebin", "debug")),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "usepdb", "trace"), False),
    "maxfail": 0,
    "tbstyle": "native",  # the others parse each file in a traceback, which can take longer than the tests
    "continue_on_collection_errors": True,
    # pytest-xdist, pytest-cov
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "no_cov": True,
    # pytest-html, pytest-reportlog, pytest-json-report, allure, pytest-split
    **dict.fromkeys(("htmlpath", "report_log", "json_report", "allure_report_dir", "store_durations")),
}


def neutralise(options: argparse.Namespace) -> None:
    vars(options).update((name, value) for name, value in _NEUTRAL.items() if hasattr(options, name))
    options.log_file = os.devnull


def settings_for_replay(settings: Settings) -> Settings:
    """A leak fails no test here, so a test that fails has not run to its end."""
    quiet = settings._replace(json=None, html=None, baseline=None, update_baseline=False, report_only=True, stall=0)
    return quiet._replace(bisect=True, bisect_test="")  # so that each failure is recorded for a comparison


class Replaying:
    def __init__(self, request: ReplayRequest, mailbox: Mailbox) -> None:
        self.request = request
        self._mailbox = mailbox
        self._progress, self._finished = mailbox.log("tests"), mailbox.log("finished")
        self._finished.keep_open()
        self._collected = Collected([], {})

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self.request.files is not None:
            session.config.args = [str(session.config.rootpath / file) for file in self.request.files]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collected.uncollected[file_of(report.nodeid)] = reason_and_text(report)[0]

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # after every plugin that shuffles or shards
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        collected = {item.nodeid: item for item in items}
        result = yield
        self._collected.files[:] = files_of([*collected.values(), *items])
        found = (collected.get(test) or collected.get(without_group(test)) for test in self.request.tests)
        items[:] = [item for item in found if item]
        for item in items:
            if (fixtures := self.request.only_fixtures.get(item.nodeid)) is not None:
                vars(item).update(fixturenames=list(fixtures), runtest=lambda: None)
        return result

    def pytest_collection_finish(self) -> None:
        self._mailbox.post("collected", self._collected)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        result = yield
        for fields in self._progress.unread()[-1:]:  # of its last try, if a plugin has rerun it
            self._finished.append(fields)
            if self.request.stop_at == (item.nodeid, ending_of(TestRecord(*fields))):
                item.session.shouldfail = "the replay has its answer"
        if isinstance(item, pytest.Function) and item.cls:
            forget_instance(item)
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if nextitem is item:  # pytest would keep even its function fixtures
            tear_down_to(item.session, item.session)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        if self.request.status is not None:
            session.exitstatus = self.request.status
        return result
