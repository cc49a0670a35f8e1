import importlib
import multiprocessing.pool  # noqa: F401  (so that this run's own guard checks it before a test edits the table)

import pytest
from harness import LEAK, WINDOWS

from pytest_torchguard.system import interpreter
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches


def faults_of(name):
    importlib.import_module(name)
    faults = Faults()
    interpreter.check_private_names(Imports(Patches(faults), faults))
    return faults


@pytest.mark.parametrize("name", interpreter.RELIED_ON)
def test_this_python_has_the_private_names(name):
    if WINDOWS and "forkserver" in name:
        pytest.skip("Windows has no fork server")
    assert faults_of(name) == {}


@pytest.mark.parametrize("path", ["renamed", "Pool._renamed", "Renamed._state"])
def test_a_missing_name_is_a_fault(monkeypatch, path):
    monkeypatch.setitem(interpreter.RELIED_ON, "multiprocessing.pool", ("Pool._state", path))
    (fault,) = faults_of("multiprocessing.pool").values()
    assert fault.message.startswith(f"multiprocessing.pool has no {path} in Python 3.")


def test_the_run_says_so_and_still_finds_leaks(suite):
    suite.write("import logging\nlogging.FileHandler = type('FileHandler', (logging.Handler,), {})", "conftest.py")
    result = suite.write(LEAK).guarded()
    assert result.verdicts == [("test_leaks", "fail", "fd")]
    assert "logging has no FileHandler._open in Python" in result.output
