"""What a run was made with."""

import contextlib
import functools
import platform
import sys
from importlib import metadata

from pytest_torchguard.model import Run


def versions_of(run: Run) -> dict[str, str]:
    return run.versions or _installed()


@functools.cache
def _installed() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in "pytest-torchguard", "pytest", "torch":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {"system": sys.platform}
