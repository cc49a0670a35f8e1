"""The operating system and the interpreter: facts, patches and stacks."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_torchguard.system.backend import Backend


def open_backend() -> Backend:
    from pytest_torchguard.system import linux

    if linux.available():
        return linux.Linux()
    from pytest_torchguard.system.portable import Portable

    return Portable()
