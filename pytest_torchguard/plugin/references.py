"""What pytest and its plugins still hold of finished tests. None of it may count as a leak."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection
from pathlib import PurePath

import pytest

from pytest_torchguard.blame.options import RunnerReferences
from pytest_torchguard.heap.handles import is_a
from pytest_torchguard.plugin import internals
from pytest_torchguard.system.exceptions import chain_of, clear_locals

_HOLD_NOTHING = (str, bytes, int, float, PurePath, pytest.FixtureRequest)


class Tracebacks:
    """Those of failed and skipped tests. pytest-rerunfailures, for one, keeps them to the end of the run."""

    def __init__(self) -> None:
        self._reported: list[weakref.ref[pytest.ExceptionInfo[BaseException]]] = []

    def add(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._reported.append(weakref.ref(excinfo))

    def errors(self) -> list[BaseException]:
        return [error for ref in self._reported if (excinfo := ref()) for error in chain_of(excinfo.value)]

    def drop_locals(self) -> None:
        for name in "last_type", "last_value", "last_traceback", "last_exc":
            vars(sys).pop(name, None)
        errors, self._reported = self.errors(), []
        for error in errors:
            clear_locals(error)


class SubtestParameters:
    """The values in `subTest(file=file)`. Their reports keep them to the end of the run."""

    def __init__(self) -> None:
        #: Those of the running test.
        self.values: list[object] = []

    @staticmethod
    def are_kept() -> bool:
        """Later versions of pytest keep only their `repr`."""
        return "pytest_subtests" in sys.modules or pytest.version_tuple[:2] == (9, 0)

    def pytest_runtest_logstart(self) -> None:
        self.values = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.values += getattr(getattr(report, "context", None), "kwargs", {}).values()


class PytestReferences(RunnerReferences):
    def __init__(
        self, tracebacks: Tracebacks, item: pytest.Item | None, keep: Collection[object], of_subtests: list[object]
    ) -> None:
        """`item` is the test that is being torn down, if any. Its arguments from the fixtures in `keep` stay."""
        self._tracebacks = tracebacks
        self._item = item
        self._keep = keep
        self._of_subtests = of_subtests

    def _arguments(self) -> dict[str, object]:
        """Those that could keep a leak alive. The others stay, in case another plugin still reads them."""
        return {
            name: value
            for name, value in (getattr(self._item, "funcargs", None) or {}).items()
            if internals.fixture_behind(self._item, name) not in self._keep
            and not any(is_a(value, cls) for cls in _HOLD_NOTHING)
        }

    def _log_records(self) -> list[list[object]]:
        return internals.captured_log_records(self._item) if self._item else []

    def droppable(self) -> list[object]:
        records = [*self._log_records(), *internals.recorded_warnings()]
        return [*self._tracebacks.errors(), *self._arguments().values(), *records, self.instance()]

    def drop(self) -> None:
        self._tracebacks.drop_locals()
        for name in list(self._arguments()):
            vars(self._item)["funcargs"][name] = None
        for records in self._log_records():
            records.clear()
        for warning in internals.recorded_warnings():
            if warning.source is not None:  # the object that a ResourceWarning is about
                warning.source = object()
            if isinstance(warning.message, Warning):
                # pytest turns an ignored error into a warning, with the error as its cause.
                clear_locals(warning.message)

    def permanent(self) -> list[object]:
        callspec = getattr(self._item, "callspec", None)
        messages = [warning.message for warning in internals.recorded_warnings()]
        parameters = [*(callspec.params.values() if callspec else ()), *self._of_subtests]
        return [*parameters, *(getattr(each, "args", ()) for each in messages)]

    def instance(self) -> object:
        return self._item and internals.instance_of(self._item)

    def drop_instance(self) -> None:
        if self._item:
            internals.forget_instance(self._item)
