"""What a process records so that its failures can be searched for later, and compared with those of a replay."""

import os
from collections.abc import Generator

import pytest

from pytest_torchguard.model import without_group
from pytest_torchguard.order.endings import HANGS, TIMED_OUT, failure_of
from pytest_torchguard.order.victims import Imported
from pytest_torchguard.plugin.internals import before_timeout_fires
from pytest_torchguard.plugin.invocation import BEGAN
from pytest_torchguard.plugin.progress import FAILURE, reason_and_text
from pytest_torchguard.policy.rules import BadInput, did_you_mean, quoted
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.system.unmocked import unmocked

_CHECK = "order"


def check_named_test(settings: Settings, items: list[pytest.Item]) -> None:
    """Now, and not after a whole run."""
    nodeids = [without_group(item.nodeid) for item in items]
    if settings.bisect_test and nodeids and not any(map(settings.asks_about, nodeids)):
        problem = f"--torchguard-bisect-test: {quoted(settings.bisect_test)} is not among the tests of this run."
        hint = did_you_mean(settings.bisect_test, nodeids)
        raise BadInput(f"{problem} {hint if hint.endswith('?') else 'Give a node id, such as ' + quoted(nodeids[0])}")


class OrderRecorder:
    def __init__(self, config: pytest.Config, mailbox: Mailbox, faults: Faults) -> None:
        self._mailbox = mailbox
        self._faults = faults
        self._sources = SourceFiles(os.fspath(config.rootpath))
        self._files: dict[str, None] = {}
        self._running = ""
        self._has_timed_out = False
        patches = Patches(faults)
        config.add_cleanup(patches.undo)
        before_timeout_fires(patches, self._timeout_fires)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._files[collector.nodeid] = None

    def pytest_collection_finish(self) -> None:
        self._mailbox.try_to_post("imported", Imported(list(self._files), unmocked.time() - BEGAN))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running, self._has_timed_out = nodeid, False

    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        is_kept_to_the_end = request.scope == "session" and not hasattr(request, "param")
        if request.scope != "function" and not is_kept_to_the_end:
            self._mailbox.try_to_post("wider fixture", request.node.nodeid)

    def _timeout_fires(self) -> None:
        self._has_timed_out = True
        self._mailbox.try_to_post(TIMED_OUT, self._running)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # but inside the guard's, so that a leak's verdict is no failure here
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        vars(report)[FAILURE] = self._faults.attempt(_CHECK, "", self._failure, call, report) if report.failed else ""
        return report

    def _failure(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> str:
        if self._has_timed_out:
            return HANGS
        error = failure_of(call.excinfo.value, reason_and_text(report)[0], self._sources) if call.excinfo else ""
        return f"{call.when}: {error}"
