import sys

import pytest
from harness import LEAK

COUNTS_WAITS_AND_COLLECTIONS = """
    import gc, pytest
    from pytest_torchguard.system.unmocked import unmocked
    COSTS = []
    unmocked.sleep = lambda seconds, sleep=unmocked.sleep: (COSTS.append("wait"), sleep(seconds))
    gc.collect = lambda age=2, collect=gc.collect: COSTS.append("full" if age == 2 else "young") or collect(age)
    gc.disable()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish():
        print("\\ncosts:", sorted(set(COSTS)))
"""
SLEEP = [sys.executable, "-c", "import time; time.sleep(60)"]
BUSY_THREAD = """
    import threading, time

    def beat():
        while True:
            time.sleep(0.01)

    def test_leaks():
        threading.Thread(target=beat, name="wandb-1", daemon=True).start()
"""
UNCLOSED_WRITER = """
    import threading
    class EventFileWriter:
        def __init__(self):
            threading.Thread(target=threading.Event().wait, args=(60,), daemon=True).start()
"""


def test_leak_is_one_failure_for_x_and_lf(suite, mode):
    result = suite.write(LEAK).guarded("-x", *mode)
    assert (result.status, result.junit("failure"), result.junit("error")) == (result.status, ["test_leaks"], [])
    assert result.status in (1, 2)  # xdist calls a stop by -x an interrupt
    assert "1 failed, 1 deselected" in suite.guarded("--lf", "test_it.py").output


def test_message(suite):
    suite.write(LEAK).guarded()
    expected = f"""\
torchguard[fd]: 1 file is still open ({suite.path.as_posix()}/test_it.py)

  opened at   test_it.py:4 in test_leaks
                  KEPT.append(open(__file__))
  kept by     test_it.KEPT[0]

  fix         Use `with open(...) as file:`, or call file.close().
  or accept   @torchguard(allow="fd:*/test_it.py", reason="...")
"""
    assert expected in (suite.path / "output.txt").read_text()


def test_verbose_shows_the_stack(suite):
    output = suite.write(BUSY_THREAD).guarded("-v", "-otorchguard_grace=0").output
    assert "  stack       test_it.py:8 in test_leaks" in output


def test_own_failure_stays_the_only_one(suite, mode):
    result = suite.write("KEPT = []\ndef test_it():\n    KEPT.append(open(__file__))\n    assert 1 == 2").guarded(*mode)
    assert "1 failed in" in result.output
    assert result.output.index("assert 1 == 2") < result.output.index("torchguard[fd] warning")
    assert result.output.count("torchguard[fd] warning") == 1


def test_report_only_beats_strict(suite):
    result = suite.write(LEAK).guarded("--torchguard-report-only", "--torchguard-strict")
    assert (result.status, result.junit("failure"), result.verdicts) == (0, [], [("test_leaks", "fail", "fd")])
    assert "kept by" in result.output


def test_strict_fails_a_warning(suite):
    result = suite.write(LEAK).guarded("-otorchguard_warn=fd", "--torchguard-strict")
    assert (result.status, result.junit("failure")) == (1, ["test_leaks"])
    assert "fails by    --torchguard-strict" in result.failure_of("test_leaks")


def test_fixture_that_is_torn_down_after_x_still_gets_its_message(suite):
    suite.write("""
        import pytest
        KEPT = []

        @pytest.fixture(scope="module")
        def log():
            KEPT.append(open(__file__))

        def test_first(log):
            KEPT.append(open(__file__))

        def test_second(log):
            pass
    """)
    assert suite.guarded("-x").output.count("kept by     test_it.KEPT[0]") == 1


def test_rules_add_up_and_allow_beats_warn(suite):
    suite.ini("torchguard_warn = *").write("""
        import pytest, socket
        pytestmark = pytest.mark.torchguard(allow="fd:*.py", reason="ours")
        KEPT = []

        @pytest.mark.torchguard(allow=["fd@*/socket.py"])
        def test_both():
            KEPT.append(open(__file__))
            KEPT.append(socket.socketpair())

        def test_one():
            KEPT.append(socket.socketpair())
    """)
    result = suite.guarded()
    assert result.verdicts == [("test_both", "accepted", "fd")] * 2 + [("test_one", "warn", "fd")]
    assert {finding["reason"] for finding in result.findings} == {"ours", "allowed by fd@*/socket.py", None}


def test_bare_kind_in_the_ini_file_switches_the_check_off(suite):
    suite.write(LEAK + "\ndef test_unpatched():\n    assert type(open) is type(len)")
    result = suite.guarded("-otorchguard_allow=fd\ndisk")  # both kinds patch `open`
    assert (result.status, result.findings) == (0, [])


@pytest.mark.parametrize(
    ("source", "args", "costs"),
    [
        ("def test_clean(tmp_path): (tmp_path / 'a').write_text('a')", [], []),
        (BUSY_THREAD, ["-otorchguard_allow=thread:wandb-*"], []),
        (LEAK, [], ["young"]),
        ("import os\ndef test_it(): os.pipe()", [], ["full", "young"]),
        (f"import subprocess\nKEPT = []\ndef test_it(): KEPT.append(subprocess.Popen({SLEEP!r}))", [], ["young"]),
        ("from board.event_file_writer import *\ndef test_it(): EventFileWriter()", [], ["full", "young"]),
        (BUSY_THREAD, [], ["full", "wait", "young"]),
    ],
    ids=["clean", "accepted", "file in a global", "pipe", "child", "writer", "thread"],
)
def test_only_suspicion_pays(suite, source, args, costs):
    suite.write(source).write(COUNTS_WAITS_AND_COLLECTIONS, "conftest.py")
    suite.write(UNCLOSED_WRITER, "board/event_file_writer.py")
    assert f"costs: {costs}" in suite.guarded(*args).output


def test_import_that_finds_nothing_costs_no_poll(suite):
    suite.write("""
        import contextlib
        from pytest_torchguard.blame.scopes import Scopes

        def test_imports(monkeypatch):
            polls = []
            monkeypatch.setattr(Scopes, "poll", lambda self, **options: polls.append(self))
            with contextlib.suppress(ImportError):
                import no_such_module
            assert not polls
            import colorsys
            assert polls
    """)
    assert suite.guarded().status == 0


def test_closest_grace_wins(suite):
    suite.write("""
        import pytest, threading
        pytestmark = pytest.mark.torchguard(grace=0)

        @pytest.mark.torchguard(grace=60)
        def test_patient(): threading.Timer(0.2, int).start()

        def test_impatient():
            timer = threading.Timer(60, int)
            timer.daemon = True
            timer.start()
    """)
    assert suite.guarded().verdicts == [("test_impatient", "fail", "thread")]


LEAKY_FIXTURE = """
    import pytest
    KEPT = []

    @pytest.fixture(scope="module", params=[1, 2])
    def leaky():
        KEPT.append(open(__file__))

    {mark}
    def test_user(leaky): pass

    @pytest.mark.torchguard
    def test_bystander(): pass
"""


def test_fixtures_leak_is_an_error_that_stops_no_test(suite, mode):
    result = suite.write(LEAKY_FIXTURE.format(mark="@pytest.mark.torchguard")).plain(*mode)
    assert (result.status, result.junit("failure")) == (1, [])
    assert "3 passed, 2 errors" in result.output
    assert "fixture     test_it.py::leaky" in result.output


@pytest.mark.parametrize("mark", ["", "@pytest.mark.torchguard(allow='fd')"], ids=["unguarded", "allowed"])
def test_fixture_follows_the_marks_of_its_users(suite, mark):
    assert suite.write(LEAKY_FIXTURE.format(mark=mark)).plain().status == 0


def test_xunit_set_up_is_a_fixture_under_its_own_name(suite):
    suite.write("""
        KEPT = []
        def setup_module(): KEPT.append(open(__file__))
        class TestIt:
            def setup_class(cls): KEPT.append(open(__file__))
            def test_it(self): pass
    """)
    owners = sorted(finding["owner"]["name"] for finding in suite.guarded().findings)
    assert owners == ["test_it.py::TestIt::setup_class", "test_it.py::setup_module"]
