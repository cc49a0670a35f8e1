"""A pytest plugin that measures from inside: when each test ended, peak memory, and torchguard's own time."""

import functools
import json
import os
import resource
import sys
import time

import pytest

ENDS = []
OWN = [0.0]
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


def pytest_addoption(parser):
    parser.addoption("--probe-own-time", action="store_true")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("probe_own_time"):
        from pytest_torchguard.blame.ledger import Ledger
        from pytest_torchguard.plugin.guard import Guard
        from pytest_torchguard.plugin.judge import Judge
        from pytest_torchguard.system.patching import Patches

        for cls, names in [
            (Ledger, ["poll", "close"]),
            (Judge, ["findings", "explanation"]),
            (Guard, ["__init__", "_judge"]),
            (Patches, ["notify"]),
        ]:
            for name in names:
                setattr(cls, name, _timed(getattr(cls, name)))


def pytest_runtest_logfinish():
    ENDS.append(time.perf_counter())


def pytest_unconfigure():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    with open(os.environ["PROBE_FILE"], "w") as file:
        json.dump({"ends": ENDS, "peak_mb": peak, "own": OWN[0]}, file)
