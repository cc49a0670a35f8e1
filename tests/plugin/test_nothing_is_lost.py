"""No way of ending a run, and no lack of room, turns a leak into silence or a traceback."""

import importlib.util

import pytest
from harness import ABORT_AT_EXIT, LEAK

HAS_SUBTESTS = pytest.version_tuple >= (9,) or importlib.util.find_spec("pytest_subtests")
SUBTESTS = () if pytest.version_tuple >= (9,) else ("-ppytest_subtests.plugin",)
needs_subtests = pytest.mark.skipif(not HAS_SUBTESTS, reason="needs subtests")


@pytest.mark.parametrize("flag", ["-x", "--maxfail=1", "--sw"])
@pytest.mark.parametrize("leaker", ["test_leaks", "narrow"])
def test_leak_stops_the_run_and_a_teardown_raises(suite, flag, leaker):
    suite.write(f"""
        import pytest
        KEPT = []

        @pytest.fixture(scope="module")
        def server():
            yield
            raise RuntimeError("could not stop")

        @pytest.fixture(scope="class")
        def narrow(): {leaker == "narrow"} and KEPT.append(open(__file__))

        class TestFirst:
            def test_leaks(self, server, narrow): {leaker == "test_leaks"} and KEPT.append(open(__file__))

        def test_last(server): pass
    """)
    result = suite.guarded(flag)
    assert (result.verdicts, result.report["complete"]) == ([(leaker, "fail", "fd")], False)
    assert "ERROR test_it.py::TestFirst::test_leaks - RuntimeError: could not stop" in result.output
    assert "Traceback (most recent call last)" not in result.output


@pytest.mark.parametrize(("flags", "complete"), [("-x", False), ("--setup-plan", False), ("-xkfails", True)])
def test_run_that_left_tests_out_is_not_complete(suite, flags, complete):
    result = suite.write("def test_fails(): assert False\ndef test_other(): pass").guarded(flags)
    assert (result.report["complete"], "no leaks" in result.output) == (complete, complete)


def test_second_interrupt_while_pytest_handles_the_first(suite):
    hook = """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_keyboard_interrupt():
            raise KeyboardInterrupt
            yield
    """
    suite.write(hook, "conftest.py").write("def test_a(): pass\ndef test_b(): raise KeyboardInterrupt")
    assert not suite.guarded().report["complete"]


@pytest.mark.linux
def test_test_that_uses_up_all_descriptors_is_named(suite, mode):
    suite.write("""
        import contextlib, resource
        KEPT = []
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        def test_leaks():
            with contextlib.suppress(OSError):
                while True:
                    KEPT.append(open(__file__))

        def test_victim(): open(__file__).close()
    """)
    result = suite.guarded(*mode)
    assert (result.status, result.verdicts) == (1, [("test_leaks", "fail", "fd")])
    assert "test_it.py::test_leaks holds" in result.explanation_of("test_victim")


def with_file_size_limit(suite, blocks, *args):
    """The output goes through a pipe, which has no such limit."""
    script = f'set -o pipefail; (ulimit -f {blocks}; exec "$@") 2>&1 | cat'
    return suite.command("bash", "-c", script, "-", *suite.pytest_command("--torchguard", *args))


@pytest.mark.linux
def test_bad_exit_is_not_lost_when_the_records_find_no_room(suite, mode):
    many = "import pytest\n@pytest.mark.parametrize('n', range(30))\n"
    suite.write(f"KEPT = []\n{many}def test_leaks(n): KEPT.append(open(__file__))\ndef test_bad(): {ABORT_AT_EXIT}")
    result = with_file_size_limit(suite, 2, "-otorchguard_warn=fd", "--torchguard-json=/dev/stdout", *mode)
    assert result.status not in (0, 3)
    assert result.output.count('"severity": "warn"') == 30
    assert "`ulimit -f` is too low" in result.output
    assert "torchguard: interpreter exit was bad" in result.output


@pytest.mark.linux
def test_report_on_a_killed_run_says_that_records_are_lost(suite):
    many = "import os, pytest\n@pytest.mark.parametrize('n', range(30))\n"
    suite.write(f"KEPT = []\n{many}def test_leaks(n): KEPT.append(open(__file__))\ndef test_dies(): os._exit(9)")
    assert "some of the plugin's records are lost" in with_file_size_limit(suite, 2).output


@needs_subtests
def test_subtests(suite):
    suite.write("""
        import os, pytest, unittest
        KEPT = []

        @pytest.fixture
        def invariants(subtests):
            yield
            with subtests.test("sorted"): pass

        def test_subtest_in_its_teardown(invariants): KEPT.append(open(__file__))

        def test_parameter(subtests):
            with subtests.test(file=open(__file__)): pass

        class Test(unittest.TestCase):
            def test_skipped_subtest(self):
                with self.subTest("cuda"):
                    if "GPU" not in os.environ:
                        self.skipTest("no GPU")
                    KEPT.append(open(__file__))
    """)
    result = suite.guarded(*SUBTESTS)
    assert result.junit("failure") == ["test_subtest_in_its_teardown"]
    entries = (
        f"test_it.py::{name} | fd | test_it.py | {name.split(':')[-1]}\n"
        for name in ("Test::test_skipped_subtest", "test_subtest_in_its_teardown")
    )
    suite.write("torchguard baseline, format 2\n" + "".join(entries), "leaks.txt")
    assert suite.guarded(*SUBTESTS, "--torchguard-baseline=leaks.txt", "--torchguard-strict").status == 0


@pytest.mark.parametrize("copy", ["copy.deepcopy(os.environ)", "dict(os.environ)"])
def test_variables_are_followed_after_os_environ_is_rebound(suite, copy):
    suite.write(f"""
        import copy, os, pytest

        @pytest.fixture
        def flag():
            os.environ["FLAG"] = "1"
            yield
            del os.environ["FLAG"]

        def test_rebinds(flag): os.environ = {copy}
        def test_clean(flag): pass
        def test_leaks(): os.environ["LEFT"] = "1"
    """)
    result = suite.guarded()
    assert (result.verdicts, result.notes[0]["subject"]) == ([("test_leaks", "note", "state")], "env.LEFT")


def test_signal_handler_is_a_holder(suite):
    suite.write("""
        import functools, signal
        def test_it(): signal.signal(signal.SIGINT, functools.partial(print, open(__file__)))
    """)
    assert suite.guarded().findings[0]["holder"].startswith("signal.getsignal(signal.SIGINT)")


def test_one_cause_in_a_library_is_one_line_and_its_rule_names_that_library(suite):
    reader = "import opener\nOPEN = []\ndef read(path): OPEN.append(opener.load(path))"
    suite.write(reader, "site-packages/shards.py").write("def load(path): return open(path)", "site-packages/opener.py")
    tests = "".join(f"def test_{number}(): shards.read(__file__)\n" for number in range(3))
    result = suite.ini("pythonpath = site-packages").write(f"import shards\n{tests}{LEAK}").guarded()
    assert "3 fail fd at site-packages/shards.py:3 in read" in result.output
    assert 'allow="fd@*/shards.py"' in result.failure_of("test_0")


def test_projects_state_with_a_severity(suite):
    conftest = """
        from pytest_torchguard import State
        CONFIG = {"note": 0, "warn": 0}

        def pytest_torchguard_state():
            return [
                State(name, lambda name=name: {name: CONFIG[name]}, CONFIG.update, severity=name) for name in CONFIG
            ]
    """
    suite.write(conftest, "conftest.py").write("""
        from conftest import CONFIG
        def test_changes(): CONFIG.update(note=1, warn=1)
        def test_after(): assert not any(CONFIG.values())
    """)
    result = suite.guarded("--torchguard-cleanup")
    assert (result.status, result.verdicts) == (
        0,
        [("test_changes", "note", "state"), ("test_changes", "warn", "state")],
    )
