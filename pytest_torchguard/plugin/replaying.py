"""Inside a replay: run just the tests that the watcher asked for, and write nothing of the user's."""

import argparse
from collections.abc import Generator
from typing import Any

import pytest

from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.shutdown.mailbox import ReplayRequest

_SECONDS_FOR_A_HANG = 10
_NEUTRAL: dict[str, object] = {
    # pytest
    **dict.fromkeys(("xmlpath", "basetemp", "pastebin", "debug")),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "usepdb", "trace"), False),
    "maxfail": 0,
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
    options.log_file = "/dev/null"


def settings_for_replay(settings: Settings) -> Settings:
    timeout = min(settings.exit_timeout, _SECONDS_FOR_A_HANG)
    return settings._replace(json=None, html=None, baseline=None, update_baseline=False, exit_timeout=timeout)


class Replaying:
    def __init__(self, request: ReplayRequest) -> None:
        self._request = request

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self._request.files is not None:
            session.config.args = [str(session.config.rootpath / file) for file in self._request.files]

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # after every plugin that shuffles or shards
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        collected = {item.nodeid: item for item in items}
        result = yield
        if self._request.tests is not None:
            # Under --dist=loadgroup, xdist appends "@group" to a node id.
            found = (collected.get(test) or collected.get(test.rpartition("@")[0]) for test in self._request.tests)
            items[:] = [item for item in found if item]
        return result
