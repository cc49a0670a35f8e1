"""The hook that a project can implement, in a conftest or a plugin."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_torchguard.model import State


@pytest.hookspec
def pytest_torchguard_state() -> Iterable[State] | State | None:
    """Return the project's own process-wide state. A guarded test that leaves any of it changed gets a finding.

    It is called once, after collection, in each process that runs tests.
    """
