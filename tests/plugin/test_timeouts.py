"""Our own work is not on pytest-timeout's clock, and the user's code always is."""

import pytest

pytestmark = pytest.mark.linux

TIMEOUT = "-ppytest_timeout", "--timeout=1"


@pytest.mark.parametrize("body", ["stream = Stream(); assert False", "stream = Stream(); stream.cycle = stream"])
def test_finalizer_that_we_set_off_is_timed(suite, body):
    suite.write(f"""
        import threading

        class Stream:
            def __init__(self): self.file = open(__file__)
            def __del__(self): threading.Event().wait()

        def test_it(): {body}
        def test_next(): pass
    """)
    result = suite.guarded(*TIMEOUT)
    assert "Timeout" in result.output
    assert result.report["complete"]


def test_no_automatic_collection_runs_a_finalizer_while_the_timer_is_off(suite):
    conftest = """
        import gc, pytest
        gc.set_threshold(0)  # so that only the collection below stands for an automatic one

        @pytest.hookimpl(wrapper=True)
        def pytest_timeout_cancel_timer():
            result = yield
            if gc.isenabled():
                gc.collect()
            return result
    """
    suite.write(conftest, "conftest.py").write("""
        import signal
        TIMED = []

        class Stream:
            def __init__(self): self.file, self.cycle = open(__file__), self
            def __del__(self): TIMED.append(signal.getitimer(signal.ITIMER_REAL)[0] > 0)

        def test_it(): Stream()
        def test_next(): assert TIMED == [True]
    """)
    assert suite.guarded("-ppytest_timeout", "--timeout=60").junit("failure") == []


def test_loop_around_the_fixture_times_out_and_one_call_does_not(suite):
    suite.write("""
        import threading

        def test_polls(leak_guard):
            with open(__file__):
                while leak_guard.findings():
                    pass

        def test_waits_once(leak_guard):
            with leak_guard.block():
                threading.Timer(1.5, int).start()
    """)
    result = suite.guarded(*TIMEOUT, "-otorchguard_grace=30")
    assert result.junit("failure") == ["test_polls"]
    assert "Timeout" in result.failure_of("test_polls")


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_look_at_a_fixtures_data_is_not_timed(suite, method):
    slow = """
        import time
        from pytest_torchguard.kinds.fd import Descriptors
        Descriptors.note_fixture = lambda self, fixture: time.sleep(1.5)
    """
    suite.write(slow, "conftest.py").write("""
        import pytest

        @pytest.fixture(scope="session")
        def rows(): return []

        def test_it(rows): pass
    """)
    assert suite.guarded(*TIMEOUT, f"--timeout-method={method}").status == 0
