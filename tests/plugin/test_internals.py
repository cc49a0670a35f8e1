"""Each private API that we use. One of these fails when a new release changes it."""

import os
import subprocess
import sys
import threading

import pytest
from harness import XDIST

from pytest_torchguard.plugin import internals
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.patching import Patches


def test_running_config(pytestconfig):
    assert internals.running_config() is pytestconfig


def test_raw_ini_value(pytestconfig):
    assert internals.raw_ini_value(pytestconfig, "testpaths") == ["tests"]


@pytest.fixture
def held():
    with open(__file__) as file:
        yield file.name


def test_fixture_internals(request):
    request.getfixturevalue("held")
    definition = request._fixture_defs["held"]
    result, *finalizers = internals.fixture_holdings(definition)
    assert result[0] == __file__
    assert finalizers
    assert internals.cached_value(definition) == [__file__]
    assert isinstance(definition, internals.FixtureDef)
    assert callable(definition.finish)
    assert "held" in internals.fixtures_used(request.node)
    assert internals.fixture_behind(request.node, "held") is definition
    assert callable(request.session._setupstate.teardown_exact)


def test_expected_errors_are_heard():
    patches, heard = Patches(Faults()), []
    internals.watch_expected_errors(patches, lambda *args: heard.append(True))
    with pytest.raises(KeyError):
        {}["missing"]
    patches.undo()
    assert heard


class TestInstance:
    def test_instance(self, request):
        assert internals.instance_of(request.node) is self
        internals.forget_instance(request.node)
        assert internals.instance_of(request.node) is None


def test_captured_log_records(request, caplog):
    assert any(records is caplog.records for records in internals.captured_log_records(request.node))


def test_our_error_hooks_are_in_front_during_a_test(suite):
    suite.write("""
        import sys, threading

        def test_it():
            for hook in sys.unraisablehook, threading.excepthook:
                assert hook.__module__ == "pytest_torchguard.system.exceptions"
    """)
    assert suite.guarded().status == 0


def test_last_failed_file(suite):
    suite.write("def test_fails(): assert False").plain()
    assert "test_fails" in internals.last_failed_file(suite.pytester.parseconfigure()).read_text()


def test_positional_arguments(suite):
    config = suite.pytester.parseconfigure("--rootdir", ".", ".", "-k", "a", "a")
    assert internals.positional_arguments(config) == {2, 5}


def test_before_timeout_fires():
    pytest_timeout, patches, calls = pytest.importorskip("pytest_timeout"), Patches(Faults()), []
    with pytest.MonkeyPatch.context() as fakes:
        for name in "timeout_sigalrm", "timeout_timer":
            fakes.setattr(pytest_timeout, name, lambda: calls.append("theirs"))
        internals.before_timeout_fires(patches, lambda: calls.append("ours"))
        pytest_timeout.timeout_sigalrm()
        pytest_timeout.timeout_timer()
        fakes.setattr(pytest_timeout, "SUPPRESS_TIMEOUT", True)  # as in pdb
        pytest_timeout.timeout_sigalrm()
        patches.undo()
    assert calls == ["ours", "theirs", "ours", "theirs", "theirs"]


def test_report_gate(suite):
    config, seen = suite.pytester.parseconfigure("-pno:terminal"), []

    class Listener:
        def pytest_runtest_logreport(self, report):
            seen.append(report)

    config.pluginmanager.register(Listener())
    gate = internals.ReportGate(config)
    report = pytest.TestReport("a.py::t", ("a.py", 0, "t"), {}, "passed", None, "call")
    gate.hold(report)
    config.hook.pytest_runtest_logreport(report=report)
    assert seen == []
    gate.release()
    assert seen == [report]


@pytest.mark.linux
def test_xdist_exit_timeout(suite):
    conftest = """
        from xdist.workermanage import NodeManager
        assert NodeManager.EXIT_TIMEOUT == 10
        NodeManager.EXIT_TIMEOUT = 0
    """
    suite.write(conftest, "conftest.py").write("import atexit, time\ndef test_it(): atexit.register(time.sleep, 60)")
    assert suite.guarded(*XDIST, "-otorchguard_exit_timeout=1").verdicts == [("test_it", "fail", "exit")]


def test_our_modules_are_not_rewritten(pytestconfig):
    assert isinstance(pytestconfig.pluginmanager.rewrite_hook._must_rewrite, set)
    assert type(internals.__loader__).__name__ == "SourceFileLoader"


def test_cpython_internals():
    assert threading._active[threading.get_ident()] is threading.current_thread()
    assert callable(threading._register_atexit)
    assert isinstance(subprocess._args_from_interpreter_flags(), list)
    assert sys.modules["_frozen_importlib"]._ModuleLockManager("name")._name == "name"
    assert callable(sys.modules["_frozen_importlib"]._find_spec)
    assert "name" not in sys.modules["_frozen_importlib"]._module_locks


def test_stderr_capture(pytestconfig):
    capture = internals.stderr_capture(pytestconfig)
    if pytestconfig.getoption("capture") != "fd":
        assert capture is None
    else:
        assert os.path.sameopenfile(capture.tmpfile.fileno(), 2)
        os.write(2, b"written")
        assert capture.snap() == "written"
