"""Whole runs. Most have a low threshold, so that they need little memory."""

import importlib.util
import json
import platform
import re
import sys

import pytest

needs_numpy = pytest.mark.skipif(not importlib.util.find_spec("numpy"), reason="needs numpy")
needs_mallinfo = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.libc_ver()[1] < "2.33", reason="needs glibc's mallinfo2"
)
needs_the_gil = pytest.mark.skipif("free-threading" in sys.version, reason="its allocator does not tell what it frees")
LOW = "torchguard_size_threshold = 16"
SPREAD = ("-p", "xdist", "-n2")
MALLOC = """
import ctypes, pytest
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p

def malloc(size):
    block = ctypes.c_void_p(LIBC.malloc(size))
    ctypes.memset(block, 1, size)
    return block
"""
COUNT_WALKS = """
import gc, pytest
from unittest import mock

@pytest.fixture(autouse=True, scope="session")
def no_walk():
    with mock.patch("gc.get_objects", wraps=gc.get_objects) as walk, mock.patch("gc.collect") as collect:
        yield
    assert (walk.call_count, collect.call_count) == (0, 0)
"""


def mebibytes(note):
    return float(re.search(r"([\d.]+) MiB", note["summary"])[1])


def by_test(result):
    assert (result.findings, result.report["switched_off"]) == ([], {})
    notes = {note["owner"]["name"].split("::")[-1]: note for note in result.notes}
    assert len(notes) == len(result.notes)
    return notes


@pytest.mark.linux
@pytest.mark.torch
def test_scenario(suite, mode):
    result = suite.check_scenario("memory", *mode, unless_skipped={"test_loss_keeps_its_graph"})
    notes = {note["owner"]["name"].split("::")[-1]: note for note in result.notes}
    holders = {test: (note["holder"] or "").removeprefix("test_memory.") for test, note in notes.items()}
    assert holders["test_model"].startswith("ZOO['large']")
    assert holders["test_view_of_an_array"].startswith("ARRAYS['frames'][0]['first']")
    assert holders["test_mapped_tensor"].startswith("MAPPED[0]")
    assert holders.get("test_loss_keeps_its_graph", "LOSSES[0]").startswith("LOSSES[0]")
    assert holders["test_steady_keeps_losses"].startswith("GROWING[")
    assert holders["test_attribute"] == "self.output"
    assert "load_table.cache_clear()" in notes["test_cached"]["fix"]
    for test in "test_views_count_once", "test_only_its_own_part":
        assert mebibytes(notes[test]) == pytest.approx(76.29, abs=1)
    assert re.search(r"\(3 tests, 38\.\d+ MiB each\)", notes["test_each_leaves_a_part"]["summary"])
    assert notes["test_many_small_tensors"]["resources"] == [{"kind": "memory", "name": "tensor"}]
    assert notes["test_steady_keeps_losses"]["details"]["grows"].endswith("4 bytes, 8 bytes, 12 bytes")


@needs_numpy
def test_clean_tests_pay_for_no_walk_of_the_heap(suite):
    suite.write(COUNT_WALKS, "conftest.py").write("import numpy\nTABLE = numpy.empty(10**8)", "table.py")
    suite.write("""
        import numpy, pytest, tempfile

        @pytest.fixture
        def batch():
            return numpy.empty(10**8)

        def test_frees(batch):
            assert len(numpy.empty(10**8)) == len(batch)

        def test_imports_while_it_holds_much():
            local = numpy.empty(10**8)
            import table

        def test_leaves_a_small_folder():
            tempfile.mkdtemp(dir=".")

        def test_last():
            pass
    """)
    result = suite.guarded()
    assert (result.status, result.verdicts) == (0, [])


@pytest.mark.linux
@needs_numpy
def test_threshold_and_enforcing_without_torch(suite):
    suite.ini("torchguard_size_threshold = 8\ntorchguard_fail = memory:array").write("""
        import numpy, pytest
        KEPT, STORE, ALLOWED = [], [], []

        def test_keeps():
            KEPT.append(numpy.empty(2**21))

        def test_block(leak_guard):
            with leak_guard.block():
                KEPT.append(numpy.empty(2**21))

        def test_steady(leak_guard):
            leak_guard.assert_steady(lambda: KEPT.append(numpy.empty(1)))

        def test_keeps_less():
            KEPT.append(numpy.empty(2**20))

        @pytest.fixture(scope="module")
        def store():
            yield STORE
            STORE.clear()

        @pytest.fixture
        def batch():
            return numpy.empty(2**21)

        def test_fills_a_fixture(store, batch, leak_guard):
            store.append(numpy.empty(2**21))
            local = numpy.empty(2**21)
            with leak_guard.block():
                assert len(numpy.empty(2**21)) == len(local)

        @pytest.mark.torchguard(allow="memory:array")
        def test_allowed(store):
            ALLOWED.append(numpy.empty(2**21))
    """)
    result = suite.guarded()
    assert result.verdicts == [(test, "fail", "memory") for test in ("test_block", "test_keeps", "test_steady")]
    assert result.junit("failure") == ["test_block", "test_keeps", "test_steady"]
    assert "KEPT[0]" in result.failure_of("test_keeps")


@pytest.mark.parametrize("args", [(), SPREAD], ids=["serial", "xdist"])
def test_one_note_for_each_holder_that_many_tests_fill(suite, args):
    many = "".join(f"def test_{n}(): load({n})\n" for n in range(60))
    suite.ini("torchguard_size_threshold = 40").write(f"from shards import load\n{many}", "test_many.py")
    suite.write("CACHE = {}\ndef load(n): CACHE[n] = b'x' * 2**20", "shards.py").write("""
        import pytest
        OLD = b"x" * (60 << 20)

        @pytest.mark.parametrize("case", [{} for _ in range(60)])
        def test_parameter(case):
            case["result"] = b"x" * 2**20

        @pytest.mark.parametrize("n", range(60))
        def test_drops(n):
            assert b"x" * 2**20

        class TestPlain:
            @pytest.mark.parametrize("n", range(60))
            def test_self(self, n):
                self.model = b"x" * 2**20
    """)
    notes = by_test(suite.guarded(*args))
    holders = {test: re.sub(r"\[\d+]", "", note["holder"]) for test, note in notes.items()}
    assert holders == {"session": "shards.CACHE", "test_parameter": "case['result']", "test_self": "self.model"}
    assert [mebibytes(note) for note in notes.values()] == pytest.approx([60] * 3, rel=0.2)
    assert "test_many.py::test_" in notes["session"]["details"]["grew in"]


@pytest.mark.skipif(not importlib.util.find_spec("pyarrow"), reason="needs pyarrow")
def test_another_allocator_and_objects_that_tell_no_size(suite):
    suite.ini(LOW).write("""
        import ctypes, pyarrow, pytest
        TABLES, BUFFERS, NUMBERS = [], [], []

        @pytest.mark.parametrize("n", range(40))
        def test_tables(n):
            TABLES.append(pyarrow.table({"a": pyarrow.repeat(n, 2**18)}))

        def test_buffers():
            BUFFERS.append(pyarrow.allocate_buffer(50 << 20))
            ctypes.memset(BUFFERS[0].address, 1, 50 << 20)

        def test_numbers():
            NUMBERS.extend(map(float, range(1_500_000)))

        @pytest.mark.parametrize("n", range(20))
        def test_needs_more_each_time(n):
            assert len(pyarrow.repeat(1, n << 17)) == n << 17
    """)
    notes = by_test(suite.guarded())
    holders = {test: note["holder"].partition("[")[0] for test, note in notes.items()}
    assert holders == {f"test_{name}": f"test_it.{name.upper()}" for name in ("tables", "buffers", "numbers")}
    assert "only likely" in notes["test_buffers"]["details"]["only a note"]


@pytest.mark.linux
def test_the_psutil_back_end_finds_the_holder_too(suite):
    suite.like("macos").ini(LOW).write("KEPT = []\ndef test_keeps(): KEPT.append(b'x' * (40 << 20))")
    assert by_test(suite.guarded())["test_keeps"]["holder"] == "test_it.KEPT[0]"


def test_a_librarys_global_is_searched_last(suite):
    suite.write("CACHE = []\nclass Figure: ALL = {}", "site-packages/lib.py").ini(f"{LOW}\npythonpath = site-packages")
    suite.write("""
        import lib
        def test_global(): lib.CACHE.append(b"x" * (40 << 20))
        def test_class(): lib.Figure.ALL[1] = b"x" * (60 << 20)
    """)
    holders = {test: note["holder"] for test, note in by_test(suite.guarded()).items()}
    assert holders == {"test_global": "lib.CACHE[0]", "test_class": "lib.Figure.ALL[1]"}


@needs_mallinfo
def test_native_memory_has_no_holder_even_beside_an_old_one(suite):
    source = """
OLD, RESULTS = b"x" * (40 << 20), []

def test_frees(): LIBC.free(malloc(40 << 20))

@pytest.mark.parametrize("n", range(40))
def test_keeps(n): RESULTS.append(malloc(1 << 20))

@pytest.mark.parametrize("n", range(100))
def test_warms_up(n): n < 20 and malloc(4 << 20)
"""
    report = "@pytest.hookimpl(tryfirst=True)\ndef pytest_sessionfinish(): malloc(40 << 20)"
    suite.write(MALLOC + report, "conftest.py")
    ((test, note),) = by_test(suite.ini(LOW).write(MALLOC + source).guarded()).items()
    assert (test, note["subject"], note["holder"]) == ("test_keeps", "native", None)
    assert mebibytes(note) == pytest.approx(40, abs=2)


@needs_the_gil
@pytest.mark.parametrize("file", ["None", "open(__file__)"], ids=["alone", "beside what another check collects"])
def test_a_cycle_that_only_a_full_collection_frees(suite, file):
    suite.ini(LOW).write(f"""
        import gc, pytest

        class Trainer:
            def __init__(self, size, *, is_old=True):
                self.data, self.file, self.hooks = b"x" * size, {file}, [self.step]
                if is_old:
                    gc.collect(1)

            def step(self): pass

        def test_young():
            gc.collect(1)  # so that no automatic collection is due, which would make it old
            Trainer(40 << 20, is_old=False)

        def test_breaks_it():
            Trainer(40 << 20).hooks.clear()

        @pytest.mark.parametrize("n", range(20))
        def test_leaves_it(n):
            Trainer(2 << 20)
    """)
    ((test, note),) = by_test(suite.guarded()).items()
    assert (test, note["subject"], note["holder"]) == ("test_leaves_it", "cycle", "Trainer.hooks[0].__self__")
    assert mebibytes(note) == pytest.approx(40, abs=4)


@needs_the_gil
def test_every_cycle_piles_up_while_the_collector_is_off(suite):
    suite.ini(LOW).write("""
        import gc, pytest
        gc.disable()

        @pytest.mark.parametrize("n", range(20))
        def test_leaves_it(n):
            cycle = [b"x" * (2 << 20)]
            cycle.append(cycle)
    """)
    note = by_test(suite.guarded())["test_leaves_it"]
    assert (note["subject"], mebibytes(note)) == ("cycle", pytest.approx(40, abs=4))


def test_an_object_that_only_native_code_refers_to_is_the_holder(suite):
    suite.ini(LOW).write("""
        import atexit

        class Server:
            def close(self): pass

        def test_registers():
            server = Server()
            server.data = b"x" * (40 << 20)
            atexit.register(server.close)
    """)
    assert by_test(suite.guarded())["test_registers"]["holder"].endswith("atexit's list: Server.data")


def test_what_is_bounded_or_let_go_of_gives_no_note(suite):
    suite.ini(LOW).write("""
        import collections, functools, pytest
        RECENT, QUEUE, TABLES, STORE = {}, collections.deque(maxlen=25), {}, []
        cases = pytest.mark.parametrize("n", range(40))

        @functools.lru_cache(maxsize=25)
        def load(n): return b"x" * 2**20

        @cases
        def test_lru_cache(n): load(n)

        @cases
        def test_deque(n): QUEUE.append(b"x" * 2**20)

        @cases
        def test_own_cache(n):
            RECENT[n] = b"x" * 2**20
            RECENT.pop(n - 25, None)

        @pytest.mark.parametrize("n", range(100))
        def test_warm_up(n):
            if n % 25 not in TABLES:
                TABLES[n % 25] = b"x" * 2**20

        @pytest.fixture(scope="module")
        def store():
            yield STORE
            STORE.clear()

        @cases
        def test_fixture(n, store): store.append(b"x" * 2**20)

        @cases
        def test_output_is_pytests(n): print("x" * 2**20)

        def test_imports(): import table
    """)
    suite.write("TABLE = b'x' * (40 << 20)", "table.py")
    assert [note for note in by_test(suite.guarded()).values() if note["subject"] != "allocator"] == []


def test_what_a_search_has_found_may_still_be_given_back(suite):
    suite.ini(LOW).write("KEPT = []\ndef test_a(): KEPT.append(b'x' * (40 << 20))\ndef test_b(): KEPT.clear()")
    assert by_test(suite.guarded()) == {}


def test_a_holder_that_changes_at_its_start_is_no_bounded_cache(suite):
    suite.ini(LOW).write("""
        import pytest
        NEWEST_FIRST, BY_NAME = [], {}

        @pytest.mark.parametrize("n", range(40))
        def test_inserts(n): NEWEST_FIRST.insert(0, b"x" * 2**20)

        @pytest.mark.parametrize("n", range(40))
        def test_latest(n): BY_NAME["latest"] = BY_NAME[n] = b"x" * 2**20
    """)
    assert by_test(suite.guarded()).keys() == {"test_inserts", "test_latest"}


def test_only_guarded_tests_get_a_note(suite):
    suite.ini(LOW).write("""
        from pytest_torchguard import torchguard
        FIRST, SECOND, THIRD = [], [], []

        def test_unmarked(): FIRST.append(b"x" * (40 << 20))

        @torchguard
        def test_marked(): SECOND.append(b"x" * (40 << 20))

        @torchguard(allow="memory")
        def test_allowed(): THIRD.append(b"x" * (40 << 20))
    """)
    notes = by_test(suite.plain("--torchguard-json=report.json"))
    assert {test: note["holder"] for test, note in notes.items()} == {"test_marked": "test_it.SECOND[0]"}


@needs_mallinfo
def test_the_heap_is_searched_only_a_few_times(suite):
    tests = "".join(f"def test_{n}(): malloc(2 << 20)\n" for n in range(40))
    suite.ini("torchguard_size_threshold = 1").write(MALLOC + tests)
    count = "import gc\ndef pytest_terminal_summary(): print('collections:', gc.get_stats()[2]['collections'])"
    result = suite.write(count, "conftest.py").guarded()
    assert len(result.notes) > 30
    assert int(re.search(r"collections: (\d+)", result.output)[1]) <= 10


@needs_mallinfo
def test_what_the_allocator_keeps_blames_no_test_and_clean_up_gives_it_back(suite):
    source = """
import psutil
START = psutil.Process().memory_info().rss

def test_fragments():
    *blocks, top_of_the_heap = [malloc(60_000) for _ in range(2000)]
    list(map(LIBC.free, blocks))

def test_last():
    print("grown:", (psutil.Process().memory_info().rss - START) >> 20)
"""
    suite.ini(LOW).write(MALLOC + source)
    for args, is_given_back in ((), False), (("--torchguard-cleanup",), True):
        result = suite.guarded("-s", *args)
        ((owner, note),) = by_test(result).items()
        assert (owner, note["subject"]) == ("session", "allocator")
        assert "MALLOC_MMAP_THRESHOLD_" in note["fix"]
        assert (int(re.search(r"grown: (\d+)", result.output)[1]) < 50) == is_given_back


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("args", [(), ("-p", "xdist", "-n1")], ids=["serial", "worker"])
def test_a_kill_leaves_the_tests_that_grew_and_the_timeline(suite, args):
    suite.ini(LOW).write("""
        import os, pytest, signal
        KEPT = []

        @pytest.mark.parametrize("n", range(40))
        def test_keeps(n): KEPT.append(b"x" * 2**20)

        @pytest.mark.parametrize("n", range(40))
        def test_drops(n): assert b"x" * 2**20

        @pytest.fixture(scope="module")
        def corpus(): return b"x" * (30 << 20)

        def test_running(corpus): os.kill(os.getpid(), signal.SIGKILL)
    """)
    result = suite.guarded("--torchguard-html=report.html", *args)
    ((size, function),) = re.findall(r"^ +([\d.]+) MiB  (\S+) \(\d+ cases", result.output, re.MULTILINE)
    assert (float(size), function) == (pytest.approx(40, abs=3), "test_it.py::test_keeps")
    assert [note["holder"].partition("[")[0] for note in result.notes] == ["test_it.KEPT"]
    assert mebibytes(result.notes[0]) == pytest.approx(40, abs=3)
    assert re.search(r" MiB  test_it.py::corpus$", result.output, re.MULTILINE)
    page = (suite.path / "report.html").read_text()
    (worker,) = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["workers"].values()
    assert len(worker["tests"]) == len(worker["reserved"]["memory"]) == 80
    assert worker["levels"]["memory"][-1] - worker["levels"]["memory"][0] > 35 << 20


@pytest.mark.parametrize("watcher", ["-otorchguard_exit_timeout=60", "-otorchguard_exit_timeout=0"])
def test_last_line_says_that_a_total_fails_a_run_whose_tests_all_pass(suite, watcher):
    suite.ini(f"{LOW}\ntorchguard_fail = memory:object").write("""
        import pytest
        KEPT = []

        @pytest.mark.parametrize("n", range(40))
        def test_keeps(n): KEPT.append(b"x" * 2**20)
    """)
    result = suite.guarded(watcher)
    why = "torchguard: this run fails for 1 leak that no test's result shows: test_it.py::test_keeps"
    assert "40 passed" in result.output
    assert (result.status, result.output.splitlines()[-1]) == (1, why)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_cases_of_a_killed_worker_and_of_another_are_all_counted(suite):
    suite.ini(LOW).write("""
        import os, pytest, signal
        KEPT = []

        @pytest.mark.parametrize("n", range(120))
        def test_keeps(n): KEPT.append(b"x" * 2**20)

        def test_running(): os.kill(os.getpid(), signal.SIGKILL)
    """)
    (note,) = suite.guarded("-p", "xdist", "-n2").notes
    assert int(re.search(r"(\d+) tests", note["summary"])[1]) == pytest.approx(120, abs=10)
