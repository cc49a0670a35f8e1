"""A pytest plugin that measures from inside: when each test ended, memory, and torchguard's own time."""

import functools
import gc
import json
import os
import time

import pytest

ENDS = []
OWN = [0.0]
COLLECTING = [0.0]
_depth = 0


def _timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        global _depth
        _depth += 1
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            _depth -= 1
            OWN[0] += 0 if _depth else time.perf_counter() - start

    return wrapper


def _time_own_collections(phase, info):
    if _depth and info["generation"] == 2:
        COLLECTING[0] += time.perf_counter() * (1 if phase == "stop" else -1)


def pytest_addoption(parser):
    parser.addoption("--probe-own-time", action="store_true")
    parser.addoption("--probe-memory", action="store_true")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("probe_own_time"):
        from pytest_torchguard.blame.scopes import Scopes
        from pytest_torchguard.plugin.checks import Checks
        from pytest_torchguard.plugin.guard import Guard
        from pytest_torchguard.plugin.memory import MemoryWatch
        from pytest_torchguard.system.patching import Patches

        gc.callbacks.append(_time_own_collections)
        for cls, names in [
            (Scopes, ["__init__", "begin_tests", "poll", "close"]),
            (Checks, ["early", "final", "explain"]),
            (Guard, ["__init__"]),
            (MemoryWatch, ["__init__", "_count", "_searching"]),
            (Patches, ["notify"]),
        ]:
            for name in names:
                setattr(cls, name, _timed(getattr(cls, name)))


def pytest_runtest_logfinish():
    ENDS.append(time.perf_counter())


def _megabytes():
    """The proportional set size of the process that was started, which may be the watcher, and of all below it."""
    import psutil

    first = psutil.Process(os.getsid(0))
    return sum(process.memory_full_info().pss for process in (first, *first.children(recursive=True))) / 2**20


def pytest_unconfigure(config):
    memory = _megabytes() if config.getoption("probe_memory") else None
    with open(os.environ["PROBE_FILE"], "w") as file:
        json.dump({"ends": ENDS, "mb": memory, "own": OWN[0], "collecting": COLLECTING[0]}, file)
