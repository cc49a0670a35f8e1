"""A project's own state, from `pytest_torchguard_state`. This is the only code of the project's that a check runs."""

import copy
from collections.abc import Callable
from typing import Any

from pytest_torchguard.kinds.state.access import Access
from pytest_torchguard.kinds.state.values import changed_briefly, comparable
from pytest_torchguard.model import State
from pytest_torchguard.system.faults import ExplainedFault
from pytest_torchguard.tracking.clock import Clock
from pytest_torchguard.tracking.release import NotReleased


def project_access(state: State, clock: Clock, switch_off: Callable[[Exception], None]) -> Access:
    def read() -> object:
        value = _call(state.read, "read")
        # It may be the live object, such as a dataclass, which a test then changes in place.
        return copy.copy(value) if comparable(value) is value else value

    def restore(value: object) -> None:
        try:
            with clock.timing():
                _call(state.restore, "restore", value)
        except ExplainedFault as fault:
            switch_off(fault)
            raise NotReleased(str(fault)) from fault

    first, second = read(), read()
    if comparable(first) != comparable(second):
        raise ExplainedFault("its read() gives a different value on each call. Return plain data, such as a list")
    return Access(read, restore if state.restore else None, comparable, changed_briefly)


def _call(function: Any, name: str, *args: object) -> object:
    try:
        return function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # pytest.skip() and sys.exit() raise no Exception
        raise ExplainedFault(f"its {name}() raised {type(error).__name__}: {error}") from error
