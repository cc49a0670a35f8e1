"""--torchguard-bisect and --torchguard-bisect-test, in real runs."""

import json
import re
import signal
import sys
import time
import xml.etree.ElementTree as ET

import pytest
from harness import LEAK, XDIST

BISECT = "--torchguard-bisect"
REPORTED = BISECT, "--torchguard-json=report.json"
POLLUTED = """
import pytest

DEFAULTS = {"width": 8}

def test_before(): pass
def test_polluter(): DEFAULTS["width"] = 3

@pytest.mark.parametrize("n", range(5))
def test_between(n): pass

def test_victim():
    VICTIM
"""
PAIR = [("test_it.py::test_polluter", "test_it.py::test_victim")]


def polluted(victim='assert DEFAULTS["width"] == 8'):
    return POLLUTED.replace("VICTIM", victim)


def pairs(result):
    return [(note["owner"]["name"], note["victim"]) for note in result.notes if note["kind"] == "order"]


def see_it(suite, note):
    return suite.command(sys.executable, "-m", "pytest", *note["replay"], "-p", "no:torchguard").output


@pytest.mark.usefixtures("each_watcher")
def test_result_is_in_every_report(suite, mode):
    suite.setenv("GITHUB_ACTIONS", "true")
    result = suite.write(polluted()).guarded(
        BISECT, "--torchguard-html=report.html", "--torchguard-strict", "-x", *mode
    )
    (note,) = result.notes
    assert (result.status, pairs(result), result.findings) == (2 if mode else 1, PAIR, [])
    assert (note["changed"], note["subject"]) == (["test_it.DEFAULTS['width']: 8 -> 3"], "polluter")
    headline = "test_it.py::test_victim passes alone, and fails after test_it.py::test_polluter"
    for text in result.output, result.failure_of("test_victim"), (suite.path / "report.html").read_text("utf-8"):
        assert f"torchguard[order] note: {headline}" in text
    assert "::notice file=test_it.py,title=torchguard[order]::" in result.output
    assert (result.junit("failure"), result.junit("error")) == (["test_victim"], [])
    assert "1 failed, 1 passed" in see_it(suite, note)


def test_nothing_is_replayed_without_the_flag_or_a_failure(suite):
    assert suite.write(polluted()).guarded().replays == 0
    assert suite.write(polluted("pass")).guarded(BISECT).replays == 0
    assert suite.write(LEAK).guarded(BISECT).replays == 0  # the leak's own message names its cause


def test_ini_option_needs_no_guard(suite):
    result = suite.ini("torchguard_bisect = true").write(polluted()).plain()
    assert "fails after test_it.py::test_polluter" in result.output
    assert "guarded" not in result.output


@pytest.mark.linux
@pytest.mark.parametrize("flags", [(), ("--torchguard",)])
def test_stream_gets_the_report_once(suite, flags):
    output = suite.write(polluted()).plain(BISECT, "--torchguard-json=/dev/stdout", *flags).output
    (report,) = re.findall(r"^{$.*?^}$", output, re.MULTILINE | re.DOTALL)
    assert len(json.loads(report)["notes"]) == 1


def test_lead_gives_way_to_the_result(suite):
    suite.write("""
        import os
        def test_polluter(): os.environ["RANK"] = "1"
        def test_innocent(): os.environ["OTHER"] = "1"
        def test_victim(): assert "RANK" not in os.environ.keys() or 1 / 0
    """)
    result = suite.guarded(BISECT)
    assert pairs(result) == PAIR
    assert "A lead" not in result.output
    assert "changed     os.environ['RANK']: missing -> a str of length 1\n" in result.output


def test_only_the_same_failure_counts(suite):
    suite.write("""
        PROBLEMS = {}

        def check(name):
            if name in PROBLEMS:
                raise RuntimeError(PROBLEMS[name])

        def test_polluter(): PROBLEMS["a"] = f"wrong shape at {id(object())}"
        def test_same_line_other_words(): PROBLEMS.setdefault("a", "wrong dtype")
        def test_same_words_other_line(): PROBLEMS["b"] = "wrong shape at 1"

        def test_victim():
            check("a")
            check("b")
    """)
    assert pairs(suite.guarded(BISECT)) == PAIR


@pytest.mark.parametrize("flags", [(), XDIST], ids=["serial", "xdist"])
def test_victim_that_crashes(suite, flags):
    suite.write(polluted('DEFAULTS["width"] == 8 or __import__("os")._exit(7)'))
    result = suite.guarded(BISECT, *flags, *["--max-worker-restart=0"] * bool(flags))
    assert (result.status, pairs(result)) == (1 if flags else 7, PAIR)
    assert "passes alone, and crashes after" in (suite.path / "junit.xml").read_text()
    assert result.notes[0]["changed"] == ["test_it.DEFAULTS['width']: 8 -> 3"]


@pytest.mark.parametrize("method", [pytest.param("signal", marks=pytest.mark.linux), "thread"])
def test_victim_that_hangs(suite, method):
    suite.write(polluted('while DEFAULTS["width"] != 8:\n        DEFAULTS.copy()'))
    result = suite.guarded(BISECT, "-ptimeout", "--timeout=1", f"--timeout-method={method}")
    assert (result.status, pairs(result)) == (1, PAIR)
    assert "passes alone, and hangs after" in result.output


def test_test_that_hangs_in_a_replay_with_no_timeout(suite):
    counts = "__import__('os').system('echo x >> runs')"  # what a shell adds is not undone
    suite.write(polluted(f"{counts}\n    while __import__('pathlib').Path('runs').read_text().count('x') == 2: pass"))
    result = suite.guarded("--torchguard-bisect-test=test_it.py::test_victim")
    assert (result.status, result.notes) == (0, [])
    assert "replay 1: alone: hangs" in result.output


def test_named_test_that_the_run_does_not_reach(suite):
    result = suite.write(polluted() + "def test_last(): pass").plain(
        "-x", "--torchguard-bisect-test=test_it.py::test_last"
    )
    assert "test_it.py::test_last was not replayed: it did not run" in result.output


def test_test_that_passes_only_after_another_may_be_named_from_any_folder(suite):
    suite.write(polluted('assert DEFAULTS["width"] == 3'), "tests/test_it.py")
    flags = (
        "--torchguard-json=../report.json",
        "--junitxml=../junit.xml",
        "--torchguard-bisect-test=test_it.py::test_victim",
    )
    result = suite.command(*suite.pytest_command(*flags), cwd=suite.path / "tests")
    assert (result.status, pairs(result)) == (0, [("tests/test_it.py::test_polluter", "tests/test_it.py::test_victim")])
    assert result.notes[0]["replay"][-2:] == ["test_it.py::test_polluter", "test_it.py::test_victim"]
    assert "fails alone, and passes after" in ET.parse(suite.path / "junit.xml").find(".//system-out").text


def test_file_that_can_be_imported_only_after_another(suite):
    suite.write("import sys\nsys.modules['stub'] = sys", "test_a.py").write("import stub\ndef test_victim(): pass")
    result = suite.guarded("--torchguard-bisect-test=test_it.py::test_victim")
    assert pairs(result) == [("test_a.py", "test_it.py::test_victim")]
    assert "can't be collected alone, and passes after the import of test_a.py" in result.output
    assert "1 passed" in see_it(suite, result.notes[0])


def test_import_of_a_file_whose_tests_are_deselected(suite):
    suite.write("SIZE = 1", "settings.py").write("import settings\nsettings.SIZE = 2\ndef test_a(): pass", "test_a.py")
    result = suite.write("import settings\ndef test_victim(): assert settings.SIZE == 1").guarded(BISECT, "-kvictim")
    (note,) = result.notes
    assert (note["owner"], note["changed"][0]) == ({"type": "collection", "name": "test_a.py"}, "settings.SIZE: 1 -> 2")
    assert "test_it" not in str(note["changed"])
    assert "1 failed, 1 deselected" in see_it(suite, note)


WIDER = """
    import pytest

    @pytest.fixture(scope="session")
    def model(): return {"layers": 2}

    @pytest.fixture(scope="session", autouse=True)
    def for_all(): __import__("os").environ["NOT_THE_POLLUTERS"] = "1"

    @pytest.fixture(scope="module")
    def small(model): model["layers"] = 1

    @pytest.fixture(scope="module")
    def uses_small(small): pass

    @pytest.fixture(scope="module")
    def innocent(): pass
"""


@pytest.mark.parametrize(
    ("polluter", "owner"),
    [
        ("def test_a(innocent, uses_small): pass", {"type": "fixture", "name": "conftest.py::small"}),
        ("def test_a(innocent, model): model['layers'] = 1", {"type": "test", "name": "test_a.py::test_a"}),
    ],
    ids=["fixture", "test that has fixtures"],
)
def test_wider_fixture(suite, polluter, owner):
    suite.write(WIDER, "conftest.py").write(polluter, "test_a.py")
    (note,) = suite.write("def test_victim(model): assert model['layers'] == 2").plain(*REPORTED).notes
    assert (note["owner"], note["changed"]) == (owner, ["<fixture model>['layers']: 2 -> 1"])
    assert "1 failed, 1 passed" in see_it(suite, note)


@pytest.mark.parametrize(("scope", "probes"), [("module", 2), ("session", 1)])
def test_victim_runs_after_each_test_unless_that_would_repeat_a_wider_fixture(suite, scope, probes):
    suite.write(
        f"""
        import os, pytest

        @pytest.fixture(scope="{scope}")
        def model(): pass

        @pytest.mark.parametrize("n", range(60))
        def test_a(n, model):
            if n == 20:
                os.environ["POLLUTED"] = "1"
        """,
        "test_a.py",
    )
    suite.write("import time\ntime.sleep(1)", "conftest.py")  # a slow start, as with torch
    result = suite.write("import os\ndef test_victim(): assert 'POLLUTED' not in os.environ").plain(*REPORTED)
    assert pairs(result) == [("test_a.py::test_a[20]", "test_it.py::test_victim")]
    assert result.output.count("again and again") == probes


def test_victim_that_runs_again_and_again_is_not_guarded_each_time(suite):
    report = "def pytest_sessionstart(session): os.system(f'echo {session.config.option.torchguard} >> flags')"
    suite.write(f"import os\n{report}", "conftest.py").write(polluted().replace("range(5)", "range(50)"))
    assert pairs(suite.guarded(BISECT)) == PAIR
    first, *replays = (suite.path / "flags").read_text().split()
    assert (first, set(replays)) == ("True", {"None"})


def test_class_that_is_set_up_and_a_victim_that_errors(suite):
    suite.write("""
        import unittest, pytest

        OPEN = []

        class TestFirst(unittest.TestCase):
            @classmethod
            def setUpClass(cls): OPEN.append(1)
            def test_a(self): pass

        class TestSecond:
            @pytest.fixture
            def fresh(self): assert not OPEN and not vars(self)
            def test_victim(self, fresh): self.used = True
    """)
    result = suite.guarded(BISECT)
    assert pairs(result) == [("test_it.py::TestFirst::setUpClass", "test_it.py::TestSecond::test_victim")]
    assert "replay 1: alone: passes (" in result.output  # twice, each time with a new instance and new fixtures


def test_twenty_victims_share_replays_and_a_message(suite):
    victims = "@pytest.mark.parametrize('n', range(20))\ndef test_victim(n):"
    result = suite.write(polluted().replace("def test_victim():", victims) + "def test_broken(): 1 / 0").guarded(BISECT)
    assert pairs(result) == [("test_it.py::test_polluter", f"test_it.py::test_victim[{n}]") for n in range(20)]
    assert {note["changed"][0] for note in result.notes} == {"test_it.DEFAULTS['width']: 8 -> 3"}
    assert result.output.count("replaying test_it.py::test_victim") == result.output.count("torchguard[order]") == 1
    assert "test_it.py::test_broken fails alone too" in result.output


@pytest.mark.parametrize(
    "addopts", ["-p randomly", "-p random_order --random-order", "-p randomly -p xdist -n1"], ids=lambda text: text[3:]
)
def test_shuffled_order_and_its_seed(suite, addopts):
    """Whichever runs second is the victim, and only if it draws the same number as in the run."""
    suite.write("").ini(f"addopts = {addopts}").write("""
        import pathlib, random, pytest

        RAN, DRAWN = [], pathlib.Path(__file__).with_name("drawn")

        @pytest.mark.parametrize("n", range(2))
        def test_it(n, pytestconfig):
            RAN.append(n)
            draw = str(random.random()) if hasattr(pytestconfig.option, "randomly_seed") else ""
            if RAN[0] != n:
                DRAWN.exists() or DRAWN.write_text(f"{n} {draw}")
                assert DRAWN.read_text() != f"{n} {draw}"
    """)
    result = suite.guarded(BISECT)
    second = int((suite.path / "drawn").read_text()[0])
    assert pairs(result) == [(f"test_it.py::test_it[{1 - second}]", f"test_it.py::test_it[{second}]")]
    assert "1 failed, 1 passed" in see_it(suite, result.notes[0])


@pytest.mark.parametrize(
    "flags",
    [
        ("-prerunfailures", "--reruns=1"),
        ("-pxdist", "-n1", "--dist=loadgroup"),
        pytest.param(("-ppytest_forked",), marks=pytest.mark.linux),
    ],
    ids=["reruns", "groups", "forked"],
)
def test_other_plugins(suite, flags):
    marks = "@pytest.mark.forked\n@pytest.mark.xdist_group('a')\ndef test_victim"
    source = polluted().replace("def test_victim", marks) + "pytestmark = pytest.mark.xdist_group('a')"
    result = suite.ini("torchguard = true\nmarkers =\n forked\n xdist_group").write(source).guarded(BISECT, *flags)
    assert (pairs(result), result.report["switched_off"]) == (PAIR, {})


@pytest.mark.torch
def test_state_table_and_random_generators(suite):
    suite.write("""
        import random, torch

        def test_polluter():
            torch.set_default_dtype(torch.float64)
            torch.rand(1), random.random()

        def test_victim():
            torch.initial_seed()
            assert torch.rand(1).dtype == torch.float32
    """)
    first, *between, last = suite.plain(*REPORTED).notes[0]["changed"]
    assert "generator" not in str(between)
    assert first == "default_dtype: torch.float32 -> torch.float64"
    assert last == "torch.random.get_rng_state(): a random generator, changed"  # and not those that the victim leaves


def test_what_a_library_reads_for_the_victim_is_compared(suite):
    suite.write("""
        import mimetypes
        mimetypes.init()
        def test_polluter(): mimetypes.add_type("text/x-shard", ".shard")
        def test_victim(): assert mimetypes.guess_type("a.shard") == (None, None)
    """)
    (note,) = suite.plain(*REPORTED).notes
    assert "mimetypes._db.types_map_inv[1]['text/x-shard']: missing -> a list of 1 item" in note["changed"]


@pytest.mark.parametrize(
    ("pollute", "check"),
    [
        ("freezegun.freeze_time('2001-01-01').start()", "time.time() > 1e9"),
        ("os.chdir(tempfile.gettempdir())", "os.path.exists('pytest.ini')"),
        ("DONE.append(1)", "sys.gettrace() is None or 1 / 0\n    assert not DONE"),
    ],
    ids=["frozen clock", "another folder", "victim that minds a trace function"],
)
def test_polluter_that_could_upset_the_search(suite, pollute, check):
    start = "import freezegun, os, sys, tempfile, time\nDONE = []\n"
    suite.write(f"{start}def test_polluter(): {pollute}\ndef test_victim():\n    assert {check}")
    result = suite.plain(*REPORTED)
    assert (pairs(result), "how sure" in result.output) == (PAIR, False)


def test_file_is_found_by_the_replays_that_start_without_it_and_put_back(suite):
    suite.write("""
        import pathlib
        def test_polluter(): pathlib.Path("lock").touch()
        def test_victim():
            found = pathlib.Path("lock").exists()
            pathlib.Path("lock").unlink(missing_ok=True)
            assert not found
    """)
    result = suite.guarded(BISECT)
    assert (pairs(result), result.notes[0]["changed"], (suite.path / "lock").exists()) == (PAIR, [], False)
    assert "changed     nothing was found" in result.output


@pytest.mark.parametrize(
    ("ini", "line"),
    [
        ("torchguard_bisect_budget = 0.01", "torchguard_bisect_budget. The fewest so far: 7 tests from"),
        ("torchguard_bisect_budget = 0", "because torchguard_bisect_budget is 0"),
        ("torchguard_exit_timeout = 0", "test order can't be searched: torchguard_exit_timeout is 0"),
        ("torchguard_allow = order:*::test_victim", "1 failed"),
    ],
)
def test_settings_that_stop_the_search(suite, ini, line):
    result = suite.ini(ini).write(polluted()).guarded(BISECT)
    assert (result.status, result.notes) == (1, [])
    assert line in result.output


def test_replays_that_cannot_start_accuse_nobody(suite):
    result = suite.write("open('started', 'x').close()", "conftest.py").write(polluted()).guarded(BISECT)
    assert (result.status, result.notes) == (1, [])
    assert re.search("test_victim could not be replayed: .*FileExistsError", result.output)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--torchguard-bisect-test=test_it.py::test_victm", "Did you mean 'test_it.py::test_victim'?"),
        ("--torchguard-bisect-test=test_it.py", "expected a test, as in test_a.py::test_fit"),
        ("-otorchguard_fail=order", "`order` only explains a test's result"),
    ],
)
def test_bad_input_is_refused_before_any_test_runs(suite, flag, message):
    result = suite.write(polluted()).plain(flag)
    assert (result.status, message in result.output, "passed" in result.output) == (4, True, False)


@pytest.mark.linux
@pytest.mark.usefixtures("each_watcher")
def test_interrupt_ends_the_search_and_keeps_the_status(suite):
    suite.write(
        polluted("if DEFAULTS['width'] == 8:\n        os.system('touch waits; sleep 600')\n    1 / 0") + "import os"
    )
    with suite.started(*suite.pytest_command(BISECT)) as process:
        while not (suite.path / "waits").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        result = suite.finish(process)
    assert (result.status, result.replays) == (1, 1)
    assert "has no proven cause: the replays were interrupted" in result.output
