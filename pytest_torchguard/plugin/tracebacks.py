"""Letting go of the locals that the tracebacks of finished tests hold."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import weakref

import pytest

from pytest_torchguard.system.errors import chain_of

_MAY_BE_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Tracebacks:
    """Those of failed and skipped tests. pytest-rerunfailures, for one, keeps them to the end of the run."""

    def __init__(self) -> None:
        self._reported: list[weakref.ref[pytest.ExceptionInfo[BaseException]]] = []

    def add(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._reported.append(weakref.ref(excinfo))

    def drop_locals(self) -> None:
        for name in "last_type", "last_value", "last_traceback", "last_exc":
            vars(sys).pop(name, None)
        while self._reported:
            excinfo = self._reported.pop()()
            for error in chain_of(excinfo.value) if excinfo else ():
                for frame, _ in traceback.walk_tb(error.__traceback__):
                    if not frame.f_code.co_flags & _MAY_BE_SUSPENDED:  # clearing would close it
                        with contextlib.suppress(RuntimeError):  # it is still running
                            frame.clear()
                            frame.f_locals  # noqa: B018  (before Python 3.13, this empties a cached copy)
