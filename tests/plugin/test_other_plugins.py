import pytest
from harness import LEAK, XDIST

ONE_LEAK = [("test_leaks", "fail", "fd")]


@pytest.mark.parametrize("method", [pytest.param("signal", marks=pytest.mark.linux), "thread"])
def test_our_wait_is_not_on_the_timeouts_clock(suite, method):
    suite.write("""
        import pytest, threading

        @pytest.mark.timeout(2)
        @pytest.mark.torchguard(grace=3)
        def test_leaks():
            threading.Thread(target=threading.Event().wait, args=(60,), daemon=True).start()

        def test_after(): pass
    """)
    result = suite.guarded("-ptimeout", f"--timeout-method={method}")
    assert result.verdicts == [("test_leaks", "fail", "thread")]
    assert "1 failed, 1 passed" in result.output
    assert "Timeout" not in result.output


@pytest.mark.linux
def test_timeout_by_signal_is_the_tests_own_failure(suite):
    suite.write("import threading\ndef test_hangs():\n    file = open(__file__)\n    threading.Event().wait()" + LEAK)
    result = suite.guarded("-ptimeout", "--timeout=1")
    assert (result.junit("failure"), result.verdicts) == (["test_hangs", "test_leaks"], ONE_LEAK)


@pytest.mark.linux
def test_timeout_by_thread_ends_the_run_and_leaves_the_report(suite):
    suite.write(LEAK + "import threading\ndef test_hangs(): threading.Event().wait()")
    result = suite.guarded("-ptimeout", "--timeout=2", "--timeout-method=thread")
    assert (result.status, result.verdicts, result.report["complete"], result.replays) == (1, ONE_LEAK, False, 0)


def test_rerun_does_not_turn_a_leak_green(suite, mode):
    suite.write("""
        import functools, pytest
        cached = functools.cache(lambda: open(__file__))
        TRIES = []

        def test_leaks(): cached()

        @pytest.fixture(scope="module")
        def shared():
            return open(__file__)

        def test_flaky(shared):
            TRIES.append(1)
            assert len(TRIES) > 1

        def test_fails(shared):
            file = open(__file__)
            assert file.closed
    """)
    result = suite.guarded("-prerunfailures", "--reruns=2", *mode)
    assert result.verdicts == ONE_LEAK
    assert "2 failed, 1 passed" in result.output


def test_asyncio(suite):
    suite.ini("asyncio_mode = auto\nasyncio_default_fixture_loop_scope = function").write("""
        import asyncio
        KEPT = []

        async def test_clean():
            await asyncio.to_thread(int)
            await (await asyncio.create_subprocess_exec("true")).wait()

        async def test_leaks():
            KEPT.append(open(__file__))
    """)
    assert suite.guarded("-pasyncio").verdicts == ONE_LEAK


@pytest.mark.parametrize("seed", [1, 2])
def test_random_order(suite, seed):
    suite.write(LEAK + "".join(f"def test_{number}(): open(__file__).close()\n" for number in range(20)))
    assert suite.guarded("-prandom_order", f"--random-order-seed={seed}").verdicts == ONE_LEAK


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="new in pytest 9")
def test_subtests(suite, mode):
    suite.write("""
        KEPT = []

        def test_leaks(subtests):
            with subtests.test():
                KEPT.append(open(__file__))

        def test_subtest_fails(subtests):
            KEPT.append(open(__file__))
            with subtests.test():
                assert False
    """)
    result = suite.guarded(*mode)
    assert result.verdicts == [*ONE_LEAK, ("test_subtest_fails", "warn", "fd")]
    assert "FAILED test_it.py::test_leaks" in result.output


def test_doctests(suite):
    source = (
        'KEPT = []\ndef leaks():\n    ">>> KEPT.append(open(__file__))"\ndef clean():\n    ">>> f = open(__file__)"'
    )
    assert suite.write(source, "docs.py").guarded("--doctest-modules").verdicts == [("docs.leaks", "fail", "fd")]


def test_warnings_as_errors_and_strict_markers(suite):
    suite.write("""
        import pytest

        @pytest.mark.torchguard
        def test_garbage():
            cycle = [open(__file__)]
            cycle.append(cycle)

        def test_after(): pass
    """)
    result = suite.guarded("-Werror", "--strict-markers")
    assert (result.status, result.findings) == (0, [])


@pytest.mark.linux
def test_xdist_worker_that_crashes(suite):
    suite.write(LEAK + "import os\ndef test_crashes(): os.abort()\ndef test_after(): pass")
    result = suite.guarded(*XDIST[:2], "-n1")
    assert "crashed while running 'test_it.py::test_crashes'" in result.output
    assert (result.status, result.verdicts, result.report["exit"]) == (1, ONE_LEAK, "unwatched")
