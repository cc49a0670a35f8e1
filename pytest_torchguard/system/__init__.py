"""The operating system and the interpreter: facts, patches and source files."""

import sys

from pytest_torchguard.system import linux
from pytest_torchguard.system.backend import Backend


def open_backend() -> Backend:
    if linux.available():
        return linux.Linux()
    # These import psutil, which is slow.
    if sys.platform == "win32":
        from pytest_torchguard.system.windows import Windows

        return Windows()
    from pytest_torchguard.system.portable import Portable

    return Portable()
