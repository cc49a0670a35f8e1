"""The operating system and the interpreter: facts, patches and source files."""

from pytest_torchguard.system import linux
from pytest_torchguard.system.backend import Backend


def open_backend() -> Backend:
    if linux.available():
        return linux.Linux()
    from pytest_torchguard.system.portable import Portable  # it imports psutil, which is slow

    return Portable()
