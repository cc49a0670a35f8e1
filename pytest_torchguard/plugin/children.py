"""Which tests and fixtures have their children guarded."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.model import Fault, Owner
from pytest_torchguard.policy.settings import MarkOptions, Settings
from pytest_torchguard.system.log import Mailbox

if TYPE_CHECKING:
    from pytest_torchguard.children.parent import Children

_CHECK = "guarding children"


def start_children(
    scopes: Scopes,
    settings: Settings,
    marks: Mapping[pytest.Item, MarkOptions],
    running_test: Callable[[], Owner | None],
    watcher: Mailbox | None,
) -> Children | None:
    """None unless a test asks for it. `running_test` returns the test that is running, if that one does."""
    tests = [item for item, options in marks.items() if options.children]
    if not tests:
        return None
    if os.name != "posix":
        scopes.context.faults[_CHECK] = Fault("children are unchecked on Windows")
        return None
    # An unmarked test may be the first to use a fixture that a marked one needs.
    fixture_names = {name for item in tests for name in getattr(item, "fixturenames", ())}
    fixtures: set[Owner] = set()

    def wants_children(owner: Owner) -> bool:
        if owner.type == "fixture" and (running_test() or owner.name.rpartition("::")[2] in fixture_names):
            fixtures.add(owner)
        return owner in fixtures or owner == running_test()

    with scopes.context.faults.contained(_CHECK):
        from pytest_torchguard.children.parent import Children  # late, because most runs never need this layer

        return Children(scopes, 0 if "exit" in settings.off else settings.exit_timeout, watcher, wants_children)
    return None
