"""A run that pytest does not finish still says what was running, and what had been found."""

import os
import signal
import subprocess

import pytest
from harness import ABORTED, LEAK, WINDOWS, needs_pystack

FOUND = [("test_leaks", "fail", "fd")]
SEGFAULT = (0xC000_0005, "died of STATUS_ACCESS_VIOLATION (0xC0000005)") if WINDOWS else (-11, "died of SIGSEGV")
WAITS = """
import faulthandler, os, signal, time

def crash():
    faulthandler._raise_exception(0xC000_0005) if os.name == "nt" else faulthandler._sigsegv()

def wait_for_peer():
    open("ready", "w").close()
    while True:
        signal.pause()
"""


def running(body):
    return f"{LEAK}{WAITS}def test_running(): {body}\ndef test_never_starts(): pass"


def wait_until_ready(suite):
    (suite.path / "ready").read_text()


@pytest.fixture
def command(suite):
    os.mkfifo(suite.path / "ready")
    return suite.pytest_command("--torchguard", "--torchguard-json=report.json", "--junitxml=junit.xml")


@pytest.mark.usefixtures("each_watcher")
@pytest.mark.parametrize(
    ("body", "flags", "status", "ending"),
    [
        pytest.param("os.kill(os.getpid(), 9)", [], -9, "died of SIGKILL", marks=pytest.mark.linux),
        ("crash()", [], *SEGFAULT),
        ("os._exit(0)", [], 0, "ended with status 0"),
        ("time.sleep(600)", ["-ptimeout", "--timeout-method=thread"], 1, "ended with status 1"),
    ],
    ids=["SIGKILL", "segfault", "os._exit", "pytest-timeout"],
)
def test_death_in_a_test(suite, body, flags, status, ending):
    mark = "import pytest\n@pytest.mark.timeout(0.2)\n" if flags else ""
    suite.write(running(body).replace("def test_running", f"{mark}def test_running"))
    suite.write("<testsuite><testcase name='of_an_earlier_run'/></testsuite>", "junit.xml")
    result = suite.guarded(*flags)
    assert (result.status, result.verdicts, result.report["complete"]) == (status, FOUND, False)
    assert (result.report["guarded"], result.junit("failure")) == (2, ["test_leaks", "test_running"])
    assert f"cut short: pytest {ending} while test_it.py::test_running was running" in result.output
    assert "torchguard[fd]" in result.failure_of("test_leaks")
    assert "KEPT.append(open(__file__))" in result.output


def test_earlier_failures_have_their_tracebacks_and_the_death_is_no_fault(suite):
    fails = "def test_fails():\n    os.environ['MY_TOKEN'] = secret = 'abc' + '12345'\n    assert not secret\n"
    result = suite.write(f"import os\n{LEAK}{fails}def test_dies(): os._exit(1)").guarded(
        "--torchguard-html=report.html"
    )
    page = (suite.path / "report.html").read_text()
    assert result.output.count(">       assert not secret") == result.output.count("KEPT.append(open(__file__))") == 1
    assert "assert not secret" in page
    assert [word for word in ("switched off", "abc12345") if word in result.output + page] == []


@pytest.mark.parametrize("hook", ["sessionfinish", "unconfigure"])
def test_conftest_that_skips_interpreter_exit(suite, hook):
    result = suite.write(f"import os\ndef pytest_{hook}(): os._exit(1)", "conftest.py").write(LEAK).guarded()
    assert (result.status, result.verdicts, result.report["exit"]) == (1, FOUND, "unwatched")
    assert (result.junit("failure"), result.junit("error")) == (["test_leaks"], [])
    assert result.output.count("KEPT.append(open(__file__))") == 1
    assert "while no test was running" in result.output


def test_death_in_collection_is_an_error_in_junit(suite):
    result = suite.write("import os\nos.abort()").guarded("-pno:faulthandler")
    assert (result.status, result.junit("error")) == (ABORTED, ["interpreter_exit"])


def test_run_in_which_nothing_is_guarded_gets_no_report(suite):
    result = suite.write("import os  # torchguard\ndef test_it(): os._exit(9)").plain()
    assert result.status == 9
    assert "torchguard:" not in result.output
    assert not (suite.path / "junit.xml").exists()


@pytest.mark.usefixtures("each_watcher")
@pytest.mark.linux
@pytest.mark.parametrize(
    ("send", "flags"),
    [("kill", []), ("killpg", []), pytest.param("kill", ["-pxdist", "-n1"], marks=needs_pystack)],
    ids=["pid", "group", "xdist"],
)
def test_sigterm_is_answered_with_the_stacks(suite, command, send, flags):
    # The worker's reports must have reached the controller.
    announce = "def pytest_runtest_logstart(nodeid):\n    if 'running' in nodeid: open(f'{WHO}.started', 'w').close()"
    suite.write(f"import os\nWHO = os.environ.get('PYTEST_XDIST_WORKER', 'pytest')\n{announce}", "conftest.py")
    suite.write(running("\n    while not os.path.exists('pytest.started'): os.sched_yield()\n    wait_for_peer()"))
    with suite.started(*command, *flags) as process:
        wait_until_ready(suite)
        getattr(os, send)(process.pid, signal.SIGTERM)
        result = suite.finish(process)
    assert (result.status, result.verdicts) == (-signal.SIGTERM, FOUND)
    assert "in wait_for_peer" in result.output
    assert "in wait_for_peer" in result.failure_of("test_running")


@pytest.mark.usefixtures("each_watcher")
@pytest.mark.linux
@needs_pystack
def test_sigterm_that_a_test_swallows_is_answered_before_sigkill_follows(suite, command):
    suite.write(running("signal.signal(signal.SIGTERM, lambda *_: None); wait_for_peer()"))
    suite.setenv("TMPDIR", str(suite.path))  # a killed watcher can't remove its folder
    with suite.started(*command, stdout=subprocess.PIPE) as process, process.stdout:
        wait_until_ready(suite)
        os.killpg(process.pid, signal.SIGTERM)
        answered = any(b"was running, and has not ended yet" in line for line in process.stdout)
        process.kill()
        result = suite.finish(process)
    assert answered
    assert result.verdicts == FOUND
    assert "in wait_for_peer" in result.failure_of("test_running")


@pytest.mark.linux
def test_a_test_cannot_see_the_dump_at_sigterm(suite):
    suite.write("""
        import multiprocessing, signal

        def test_it():
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            child = multiprocessing.get_context("fork").Process(target=signal.pause)
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
            child.close()
    """)
    assert suite.guarded().status == 0
