import pytest
from harness import ABORT_AT_EXIT, LEAK, WINDOWS

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.tracking.kind import Tracker

HOSTILE = """
    import builtins, contextlib, errno, os, subprocess, threading, time
    from unittest import mock
    import freezegun, psutil, pytest
    KEPT, real_open = [], open

    @pytest.fixture(scope="class")
    def hostile(request):
        with contextlib.ExitStack() as stack:
            {hostility}
            yield

    class TestUnder:
        def test_clean(self, hostile):
            pass

        def test_leaks_a_thread(self, hostile):
            threading.Thread(target=threading.Event().wait, args=(60,), daemon=True).start()

        def test_clean_again(self, hostile):
            threading.Timer(0.01, int).start()

    def test_leaks_a_file():
        KEPT.append(open(__file__))
"""
USE_UP_DESCRIPTORS = """import resource
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limit)
            stack.callback(subprocess.Popen(["cat"], stdin=subprocess.PIPE).communicate)
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, limit[1]))
            with contextlib.suppress(OSError):
                while True:
                    stack.callback(os.close, os.dup(1))"""
HOSTILITIES = {
    "pyfakefs": "request.getfixturevalue('fs_class')",
    "freezegun": "stack.enter_context(freezegun.freeze_time('2020-01-01'))",
    "os": "stack.enter_context(mock.patch.multiple(os, getpid=int, listdir=list, open=None, waitid=None, create=True))",
    "time": "stack.enter_context(mock.patch.multiple(time, sleep=None, monotonic=lambda: 0))",
    "open": "stack.enter_context(mock.patch('builtins.open', mock.mock_open()))",
    "psutil": "stack.enter_context(mock.patch.object(psutil, 'Process', None))",
    "descriptors": USE_UP_DESCRIPTORS,
    "chdir": "stack.callback(os.chdir, os.getcwd()); os.chdir('/')",
}


@pytest.mark.parametrize("hostility", HOSTILITIES)
def test_verdicts_under_hostile_tests(suite, hostility):
    if WINDOWS and hostility == "descriptors":
        pytest.skip("Windows has no such limit to lower")
    suite.write(HOSTILE.format(hostility=HOSTILITIES[hostility]))
    result = suite.guarded("-pfakefs", "-otorchguard_grace=1")
    assert result.verdicts == [("test_leaks_a_file", "fail", "fd"), ("test_leaks_a_thread", "fail", "thread")]
    assert result.report["switched_off"] == {}
    assert "2 failed, 2 passed" in result.output


@pytest.mark.linux
def test_forked_child_is_left_alone(suite):
    suite.write("""
        import os, threading
        from pytest_torchguard.tracking.context import TrackerContext

        def test_forks(monkeypatch):
            recorded, creation = [], TrackerContext.creation
            monkeypatch.setattr(TrackerContext, "creation", lambda self: recorded.append(1) or creation(self))

            def count_records():
                recorded.clear()
                os.close(os.open(__file__, os.O_RDONLY))
                threading.Thread(target=int).start()
                return len(recorded)

            if (pid := os.fork()) == 0:
                os._exit(7 + count_records())
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
            assert count_records() == 2
    """)
    result = suite.guarded()
    assert (result.status, result.findings) == (0, [])


def breaking(module, target, error="ZeroDivisionError('injected')"):
    return f"""
        import errno, pytest_torchguard.{module} as module
        def broken(*args, **kwargs):
            raise {error}
        module.{target} = broken
    """


def assert_contained(result, check, status=0):
    assert result.status == status
    assert "INTERNALERROR" not in result.output
    assert result.output.count(f"switched off {check} after a fault") == 1


CLEAN = "import threading\ndef test_one(): threading.Timer(0.01, open(__file__).close).start()\ndef test_two(): pass"


@pytest.mark.linux
@pytest.mark.torch
@pytest.mark.parametrize("method", ["__init__", "poll"])
def test_fault_in_each_tracker(suite, method):
    kinds = [name for name, kind in KINDS.items() if getattr(kind.tracker, method) is not getattr(Tracker, method)]
    conftest = "".join(breaking(f"kinds.{kind}", f"KIND.tracker.{method}") for kind in kinds)
    result = suite.write(conftest, "conftest.py").write(f"import torch\n{CLEAN}").guarded()
    assert len(kinds) > 3
    for kind in kinds:
        assert_contained(result, kind)


@pytest.mark.parametrize("method", ["__init__", "poll"])
def test_fault_in_one_tracker_leaves_the_others_on(suite, method):
    result = suite.write(breaking("kinds.process", f"KIND.tracker.{method}"), "conftest.py").write(LEAK).guarded()
    assert_contained(result, "process", status=1)
    assert (result.junit("failure"), list(result.report["switched_off"])) == (["test_leaks"], ["process"])


@pytest.mark.parametrize(
    ("module", "target", "check"),
    [
        ("kinds.fd", "Descriptors._recorded", "fd"),
        ("kinds.fd", "OpenDescriptor.alive", "fd"),
        ("kinds.fd", "OpenDescriptor.describe", "fd"),
        ("blame.check", "group_parts", "blame"),
        ("system.imports", "_Probe.run", "import tracking"),
        ("plugin.activation", "Scopes", "the guard"),
    ],
)
def test_fault_while_judging(suite, mode, module, target, check):
    suite.write(LEAK).write(breaking(module, target), "conftest.py")
    assert_contained(suite.guarded("-otorchguard_warn=fd", *mode), check)


@pytest.mark.parametrize(
    ("module", "target", "check"),
    [
        ("report.json_report", "render", "the JSON report"),
        ("report.html_report", "render", "the HTML report"),
        ("plugin.results", "summary", "the summary"),
        ("report.github", "annotation_lines", "annotations"),
        ("policy.staleness", "review", "the baseline"),
    ],
)
def test_fault_in_a_reporter(suite, module, target, check):
    suite.write(LEAK).write(breaking(module, target), "conftest.py")
    suite.write("torchguard baseline, format 1", "known.txt")
    flags = "-otorchguard_warn=fd", "--torchguard-html=report.html", "--torchguard-baseline=known.txt"
    assert_contained(suite.guarded(*flags), check)


@pytest.mark.parametrize(
    ("module", "target", "check"),
    [("blame.kept", "find_holders", "kept by"), ("plugin.reports", "messages", "messages")],
)
def test_fault_in_the_wording_keeps_the_verdict(suite, module, target, check):
    result = suite.write(LEAK).write(breaking(module, target), "conftest.py").guarded()
    assert_contained(result, check, status=1)
    assert result.junit("failure") == ["test_leaks"]


def test_fault_fails_a_strict_run_and_shows_its_traceback_when_verbose(suite, mode):
    suite.write(CLEAN).write(breaking("kinds.state", "KIND.tracker.poll"), "conftest.py")
    result = suite.guarded("--torchguard-strict", *mode)
    assert_contained(result, "state", status=1)
    assert "in broken" not in result.output
    assert 'conftest.py", line 3, in broken' in suite.guarded("-v", *mode).output


FULL_DISK = """
    import errno, os
    def fsync(fd):
        raise OSError(errno.ENOSPC, "No space left on device")
    os.fsync = fsync
    os.execv = lambda *args: fsync(0)  # so the watcher stays in this interpreter, with this disk
"""


def test_full_disk_loses_nothing(suite):
    before = "torchguard baseline, format 1\n# a comment\n"
    suite.write(LEAK).write(before, "known.txt").write(FULL_DISK, "full_disk.py")
    flags = "--torchguard-baseline=known.txt", "--torchguard-update-baseline", "--torchguard-html=report.html"
    result = suite.guarded("-pfull_disk", *flags)
    for check in "the baseline", "the JSON report", "the HTML report":
        assert_contained(result, check, status=1)  # an update that wrote nothing has failed
    assert (suite.path / "known.txt").read_text() == before
    assert not list(suite.path.glob(".*.tmp"))


@pytest.mark.linux
def test_full_disk_while_amending_reports_keeps_the_exit_verdict(suite):
    suite.write(f"def test_it():\n    {ABORT_AT_EXIT}").write(FULL_DISK, "full_disk.py")
    result = suite.plain("--torchguard", "-pfull_disk")
    for check in "the JUnit report", "the --lf cache":
        assert_contained(result, check, status=1)


@pytest.mark.linux
def test_no_room_for_the_watchers_records(suite):
    full = "OSError(errno.ENOSPC, 'No space left on device')"
    suite.write(CLEAN).write(breaking("system.log", "Mailbox.post", full), "conftest.py")
    assert_contained(suite.guarded(), "exit")
    assert suite.write(LEAK).guarded().junit("failure") == ["test_leaks"]
