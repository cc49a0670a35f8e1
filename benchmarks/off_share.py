"""A pytest plugin that times what torchguard does in a run that does not use it: its imports and its hooks."""

import importlib
import os
import time
from pathlib import Path

_start = time.perf_counter()
hooks = importlib.import_module("pytest_torchguard.plugin.hooks")
OWN = [time.perf_counter() - _start]


def _timed(function):
    def wrapper(*args):
        start = time.perf_counter()
        try:
            return function(*args)
        finally:
            OWN[0] += time.perf_counter() - start

    return wrapper


# All that its hooks call while it is off.
hooks.marks_in_sight = _timed(hooks.marks_in_sight)
hooks._asks_for_guard = _timed(hooks._asks_for_guard)
hooks.options.add_options = _timed(hooks.options.add_options)
hooks.options.is_configured = _timed(hooks.options.is_configured)


def pytest_unconfigure():
    Path(os.environ["PROBE_FILE"]).write_text(str(OWN[0]))
