import re

import pytest
from harness import XDIST

OLD_SUITE = """
import functools, pytest
KEPT = []

@functools.cache
def shared():
    return open(__file__)

@pytest.fixture(scope="module")
def careless():
    KEPT.append(open(__file__))

@pytest.mark.parametrize("case", [1, 2])
def test_old(case):
    if case == 2:
        KEPT.append(open(__file__))

def test_first_user(): shared()
def test_second_user(): shared()
def test_fixture_user(careless): pass
"""
CACHE = "* | fd | test_it.py | shared | 1 file | kept by shared()"
FIXTURE = "test_it.py::careless | fd | test_it.py | careless | 1 file"
OLD = "test_it.py::test_old[2] | fd | test_it.py | test_old | 1 file"
FIXED = OLD_SUITE.replace("open(__file__)", "None")


@pytest.fixture
def adopted(suite):
    suite.ini("torchguard_baseline = known.txt").write(OLD_SUITE)
    assert suite.guarded("--torchguard-update-baseline").status == 0
    return suite


def entries(suite):
    return (suite.path / "known.txt").read_text().splitlines()[2:]


def test_old_leaks_pass_and_a_new_one_fails(adopted, mode):
    assert entries(adopted) == [CACHE, FIXTURE, OLD]
    adopted.write("\n\n# lines move\n" + OLD_SUITE + "def test_new(): KEPT.append(open(__file__))")
    result = adopted.guarded("--torchguard-strict", "-k", "not first_user", *mode)
    assert (result.junit("failure"), result.junit("error"), result.report["stale"]) == (["test_new"], [], [])


def test_update_under_xdist_writes_the_same_file(adopted):
    (adopted.path / "known.txt").unlink()
    adopted.guarded("--torchguard-update-baseline", *XDIST[:3])
    assert entries(adopted) == [CACHE, FIXTURE, OLD]


def test_stale_entries_are_reported_fail_when_strict_and_go_on_update(adopted, mode):
    result = adopted.write(FIXED).guarded(*mode)
    assert (result.status, result.report["stale"]) == (0, [CACHE, FIXTURE, OLD])
    assert "3 stale baseline entries" in result.output
    assert adopted.guarded("--torchguard-strict", *mode).status == 1
    adopted.guarded("--torchguard-update-baseline", *mode)
    assert entries(adopted) == []


@pytest.mark.parametrize(
    ("selection", "left"),
    [(["-k", "test_old"], [CACHE, FIXTURE]), (["test_it.py::test_old[1]"], [CACHE, FIXTURE, OLD])],
)
def test_partial_run_changes_only_owners_that_ran_in_full(adopted, selection, left):
    adopted.write(FIXED).guarded("--torchguard-update-baseline", *selection)
    assert entries(adopted) == left


def test_skipped_owner_is_not_stale_but_a_vanished_one_is(adopted):
    adopted.write(OLD_SUITE.replace("    if case == 2:", "    pytest.skip()\n    if case == 2:"))
    assert adopted.guarded().report["stale"] == []
    adopted.write(OLD_SUITE.replace("test_old", "test_renamed").replace("careless", "other"))
    assert adopted.guarded("-k", "first_user").report["stale"] == [FIXTURE, OLD]


def test_library_cache_is_accepted_for_whoever_fills_it(suite):
    library = "import functools\n@functools.cache\ndef connect(): return open(__file__)"
    suite.ini("torchguard_baseline = known.txt\npythonpath = site-packages").write(library, "site-packages/lib.py")
    suite.write("import lib\ndef test_a(): lib.connect()\ndef test_b(): lib.connect()")
    suite.guarded("--torchguard-update-baseline")
    assert entries(suite) == ["* | fd | site-packages/lib.py | connect | 1 file | kept by connect()"]
    assert suite.guarded("-k", "test_b").verdicts == [("test_b", "accepted", "fd")]


def test_entry_holds_for_the_installed_package_and_for_its_source(suite):
    library = "import os\ndef start(): return os.open(os.devnull, os.O_RDONLY)"
    suite.write(library, "src/shards/io.py").write(library, "site-packages/shards/io.py")
    suite.ini("torchguard_baseline = known.txt").write("import shards.io\ndef test_it(): shards.io.start()")
    suite.guarded("--torchguard-update-baseline", "-o", "pythonpath=site-packages")
    assert entries(suite) == ["test_it.py::test_it | fd | src/shards/io.py | start | 1 raw_descriptor"]
    assert suite.guarded("--torchguard-strict", "-o", "pythonpath=src").status == 0
    suite.write(
        "torchguard baseline, format 2\ntest_it.py::test_it | fd | test_it.py | test_it | through shards", "known.txt"
    )
    assert suite.guarded("--torchguard-strict", "-o", "pythonpath=site-packages").status == 0
    assert suite.guarded("--torchguard-strict", "-o", "pythonpath=src").status == 0


def test_leak_that_now_ends_in_the_grace_time_or_by_a_collection_is_stale(suite):
    source = """
        import threading, time
        KEPT = []

        def test_thread():
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()

        def test_cycle():
            cycle = [open(__file__)]
            cycle.append(cycle)
            KEPT.append(cycle)
    """
    suite.ini("torchguard_baseline = known.txt").write(source)
    suite.guarded("--torchguard-update-baseline", "-o", "torchguard_grace=0")
    suite.write(source.replace("600", "0.2").replace("KEPT.append(cycle)", ""))
    result = suite.guarded("-o", "torchguard_grace=60")
    assert (result.findings, result.report["stale"], len(entries(suite))) == ([], entries(suite), 2)


NOT_BLAMED = """
import multiprocessing.resource_tracker, pytest, warnings

@pytest.fixture(scope="module")
def tidy():
    files = []
    yield files
    for file in files:
        file.close()

@pytest.fixture(scope="module")
def careless():
    yield KEPT
KEPT = []

def test_singleton(): multiprocessing.resource_tracker.ensure_running()
def test_tidy(tidy): tidy.append(open(__file__))
def test_careless(careless): careless.append(open(__file__))
def test_fixed(): pass
def test_warning(): warnings.warn(UserWarning(open(__file__)))
"""
ENTRIES = """torchguard baseline, format 1
test_it.py::test_careless | fd | test_it.py | test_careless
test_it.py::test_fixed | fd | test_it.py | test_fixed
test_it.py::test_singleton | process | test_it.py | test_singleton
test_it.py::test_tidy | fd | test_it.py | test_tidy
test_it.py::test_warning | fd | test_it.py | test_warning
"""


@pytest.mark.linux
@pytest.mark.parametrize("format", ["format 1", "format 2"])
def test_entry_for_what_is_not_blamed_on_its_owner_is_stale_and_an_update_drops_it(suite, format):
    suite.ini("torchguard_baseline = known.txt").write(NOT_BLAMED).write(
        ENTRIES.replace("format 1", format), "known.txt"
    )
    result = suite.guarded()
    assert (result.report["stale"], result.verdicts) == (ENTRIES.splitlines()[1:], [("careless", "fail", "fd")])
    suite.guarded("--torchguard-update-baseline")
    assert (suite.path / "known.txt").read_text().splitlines() == [
        "torchguard baseline, format 3",
        "test_it.py::careless | fd | test_it.py | test_careless | 1 file",
    ]


def test_entry_for_a_note_is_stale_and_an_update_drops_it(suite):
    entry = "test_it.py::test_it | state | test_it.py | test_it"
    suite.ini("torchguard_baseline = known.txt").write("import os\ndef test_it(): os.environ['MASTER_PORT'] = '1'")
    result = suite.write(f"torchguard baseline, format 1\n{entry}", "known.txt").guarded()
    assert (result.status, result.verdicts, result.report["stale"]) == (0, [("test_it", "note", "state")], [entry])
    suite.guarded("--torchguard-update-baseline")
    assert "test_it" not in (suite.path / "known.txt").read_text()


@pytest.mark.linux
def test_partial_update_keeps_the_other_entries_of_format_1(suite):
    suite.ini("torchguard_baseline = known.txt").write(NOT_BLAMED).write(ENTRIES, "known.txt")
    suite.guarded("--torchguard-update-baseline", "-k", "fixed")
    lines = [line for line in ENTRIES.replace("format 1", "format 3").splitlines() if "test_fixed" not in line]
    assert (suite.path / "known.txt").read_text().splitlines() == lines


def test_damaged_baseline_is_never_overwritten(adopted):
    damaged = (adopted.path / "known.txt").read_text() + "=======\n"
    result = adopted.write(damaged, "known.txt").guarded("--torchguard-update-baseline")
    assert (result.status, (adopted.path / "known.txt").read_text()) == (pytest.ExitCode.USAGE_ERROR, damaged)
    assert "known.txt:6" in result.output


GROWING = """
    import multiprocessing.pool, os, pytest, threading
    KEPT, SIZE = [], int(os.environ["SIZE"])

    @pytest.fixture(scope="module")
    def logs():
        yield KEPT

    @pytest.mark.parametrize("case", range(SIZE))
    def test_adds_to_a_fixture(logs, case): logs.append(open(__file__))

    def test_more_cores(): OWN.append(multiprocessing.pool.ThreadPool(SIZE))

    @pytest.mark.parametrize("case", range(SIZE))
    def test_more_cases(case): OWN.append(open(__file__))

    def test_more_pools(): OWN.extend(multiprocessing.pool.ThreadPool(1) for _ in range(SIZE))
    def test_more_files(): OWN.extend(open(__file__) for _ in range(SIZE))

    def test_more_threads():
        for _ in range(SIZE):
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    def test_more_blocks(leak_guard):
        for _ in range(SIZE):
            with leak_guard.block():
                OWN.append(open(__file__))

    OWN = []
"""


def test_only_more_of_a_leak_fails(suite, mode):
    suite.ini("torchguard_baseline = known.txt").write(GROWING).setenv("SIZE", "2")
    suite.guarded("--torchguard-update-baseline")
    suite.setenv("SIZE", "1")
    assert suite.guarded("--torchguard-strict", *mode).status == 0
    suite.setenv("SIZE", "3")
    result = suite.guarded(*mode)
    assert result.junit("failure") == [f"test_more_{what}" for what in ("blocks", "files", "pools", "threads")]
    assert result.junit("error") == []
    assert re.findall(r"(accepts|found) .* (\d file)", result.failure_of("test_more_files")) == [
        ("accepts", "2 file"),
        ("found", "3 file"),
    ]


@pytest.mark.linux
@pytest.mark.torch
def test_format_2_opens_whole_and_an_update_tells_namesakes_apart(suite):
    source = """
        import functools, torch

        @functools.cache
        def loader(): return torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)

        def test_epoch(): list(loader())
    """
    old = "* | dataloader | site-packages/torch/utils/data/dataloader.py | __iter__ | kept by loader()._iterator"
    suite.ini("torchguard_baseline = known.txt").write(source)
    result = suite.write(f"torchguard baseline, format 2\n# why\n{old}", "known.txt").guarded("--torchguard-strict")
    assert (result.status, "1 baseline entry lacks a count" in result.output) == (0, True)
    assert "lacks a count" not in suite.guarded("--torchguard-update-baseline").output
    assert (suite.path / "known.txt").read_text().splitlines()[1:] == [
        "# why",
        "* | dataloader | test_it.py | loader | 1 dataloader | kept by loader()._iterator",
    ]
    result = suite.write(source.replace("test_epoch", "test_new"), "test_new.py").guarded()
    assert result.junit("failure") == ["test_new"]
    assert "accepts  * | dataloader | test_it.py" in result.failure_of("test_new")


def test_update_says_what_changed_and_keeps_a_comment_with_its_renamed_entry(adopted):
    known = adopted.path / "known.txt"
    known.write_text(known.read_text().replace(OLD, f"# of old\n{OLD}").replace(FIXTURE, f"# of careless\n{FIXTURE}"))
    adopted.write(OLD_SUITE.replace("test_old", "test_new").replace("():\n    KEPT.append(open(__file__))", "(): pass"))
    new = OLD.replace("test_old", "test_new")
    hint = f"1 entry looks renamed; an update keeps a comment with its entry:\n    was  {OLD}\n    is   {new}\n"
    assert hint in adopted.guarded().output
    changes = f"1 entry added to the baseline:\n    + {new}\n2 entries removed from the baseline:\n    - {FIXTURE}\n"
    assert changes in adopted.guarded("--torchguard-update-baseline").output
    assert entries(adopted) == [CACHE, "# of old", new, entries(adopted)[3], "# of careless"]


@pytest.mark.parametrize("watcher", ["-otorchguard_exit_timeout=60", "-otorchguard_exit_timeout=0"])
def test_last_line_says_why_strict_fails_a_run(adopted, watcher):
    adopted.write(FIXED + "def test_warns(): KEPT.append(open(__file__))")
    result = adopted.guarded("--torchguard-strict", "-otorchguard_warn=fd", watcher)
    why = "torchguard: --torchguard-strict fails this run for 1 warning, 3 stale baseline entries"
    assert (result.status, result.output.splitlines()[-1]) == (1, why)


def test_last_failed_hides_tests_and_so_confirms_no_entry_for_anyone(adopted):
    adopted.write(FIXED).write("import os\ndef test_it(): assert os.path.exists('mended')", "test_flaky.py").guarded()
    assert adopted.write("", "mended").guarded("--lf").report["stale"] == []
