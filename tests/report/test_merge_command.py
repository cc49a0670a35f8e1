"""`torchguard merge`, on the reports of real runs."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from harness import ABORT_AT_EXIT, LEAK, XDIST

from pytest_torchguard.__main__ import main

SAMPLES = Path(__file__).parents[1] / "samples"
SHARD = (SAMPLES / "report-1-shard.json").read_text()
ENTRY = "tests/test_it.py::test_leaks | fd | tests/test_it.py | test_leaks | 1 file"
STALE = "tests/test_it.py::test_clean | fd | tests/test_it.py | test_clean | 1 file"
BASELINE, UPDATE = "--baseline=known.txt", "--update-baseline"

SUITE = """
import functools, os, pytest
KEPT = []

def leak(): KEPT.append(None if "FIXED" in os.environ else open(__file__))

@functools.cache
def shared(key): return None if "FIXED" in os.environ else open(__file__)

@pytest.fixture(scope="module")
def careless(): leak()

@pytest.mark.parametrize("key", range(3))
def test_fills(key): shared(key)

@pytest.mark.parametrize("files", [0, 1, 2, 1])
def test_spread(files, careless):
    shared(0)
    for _ in range(files): leak()

class TestIt:
    def test_method(self): leak()
"""


@pytest.fixture
def merge(suite, capfd):
    def merge(*args):
        capfd.readouterr()
        status = main(["merge", *args])
        return status, "".join(capfd.readouterr())

    return merge


def entries(suite):
    return [line for line in (suite.path / "known.txt").read_text().splitlines() if " | " in line and line[0] != "#"]


def run_shards(suite, *shards):
    for number, args in enumerate(shards):
        suite.plain("--torchguard", "--torchguard-report-only", f"--torchguard-json=reports/{number}.json", *args)


@pytest.mark.parametrize(
    "shards",
    [
        [
            ("-ppytest_split.plugin", "--splits=2", f"--group={n}", "--splitting-algorithm=least_duration")
            for n in (1, 2)
        ],
        [("tests/slow",), ("--ignore=tests/slow", *XDIST[:3])],
        [("tests/test_it.py::TestIt", "tests/slow"), ("tests/test_it.py::test_fills", "tests/test_it.py::test_spread")],
    ],
    ids=["pytest-split", "folders", "node ids"],
)
def test_shards_write_and_empty_the_baseline_as_a_whole_run_does(suite, merge, shards):
    suite.ini("testpaths = tests").write(SUITE, "tests/test_it.py").write("def test(): pass", "tests/slow/test_s.py")
    suite.guarded("--torchguard-baseline=known.txt", "--torchguard-update-baseline")
    whole = entries(suite)
    (suite.path / "known.txt").unlink()
    run_shards(suite, *shards)
    assert merge("reports/*.json")[0] == 1
    status, output = merge("reports/*.json", BASELINE, UPDATE)
    assert (status, entries(suite), len(whole)) == (0, whole, 9)
    assert [entry for entry in whole if f"    + {entry}" not in output] == []

    suite.setenv("FIXED", "1")
    run_shards(suite, *shards)
    shutil.rmtree(suite.path / "tests")
    assert "no report" in merge("reports/0.json", BASELINE, UPDATE)[1]
    assert whole[0] in entries(suite)
    assert merge("reports/*.json", BASELINE, "--strict")[0] == 1
    assert (merge("reports/*.json", BASELINE, UPDATE)[0], entries(suite)) == (0, [])


def test_shard_of_pytest_split_that_one_leg_lacks(suite, merge):
    suite.write("def test_a(): pass\ndef test_b(): pass")
    run_shards(suite, [], ["-ppytest_split.plugin", "--splits=2", "--group=1", *XDIST[:3]])
    assert "1 test ran in no report of one leg, such as test_it.py::test_b" in merge("reports/*.json")[1]


def test_shard_with_no_tests_spoils_nothing(suite, merge):
    suite.write("def test_clean(): pass", "tests/test_it.py").write(
        f"torchguard baseline, format 3\n{STALE}", "known.txt"
    )
    run_shards(suite, *(["-ppytest_split.plugin", "--splits=2", f"--group={n}"] for n in (1, 2)))
    assert (merge("reports/*.json", BASELINE, UPDATE)[0], entries(suite)) == (0, [])


@pytest.mark.linux
def test_report_that_cannot_be_written_is_an_error(suite, merge):
    suite.write(SHARD, "shard.json")
    status, output = merge("shard.json", "--html=/dev/full")
    assert (status, output.splitlines()[-1][:47]) == (2, "torchguard: error: can't write the HTML report:")


def test_runs_tell_a_deleted_test_from_one_that_only_other_machines_have(suite, merge):
    suite.write("import pytest\ndef test_it(): pass\nif False:\n    def test_gpu(): pass")
    suite.write("import pytest\npytest.importorskip('absent')\ndef test_it(): pass", "test_skipped.py")
    owners = "test_gone.py::test_it", "test_it.py::test_gone", "test_it.py::test_gpu", "test_skipped.py::test_it"
    lines = [f"{owner} | fd | lib.py | start | 1 file" for owner in owners]
    suite.write("\n".join(["torchguard baseline, format 3", *lines]), "known.txt")
    run_shards(suite, ["--torchguard-baseline=known.txt"])
    for file in suite.path.glob("*.py"):
        file.unlink()
    output = merge("reports/0.json", BASELINE, UPDATE)[1]
    assert entries(suite) == lines[2:]
    assert f"{lines[3]}  # test_skipped.py was skipped" in output


def test_crash_at_exit_gets_its_entry_and_then_goes_stale(suite, merge):
    run_shards(suite.write(f"def test_it(): {ABORT_AT_EXIT}"), [])
    assert merge("reports/0.json")[0] == 1
    merge("reports/0.json", BASELINE, UPDATE)
    assert entries(suite) == ["test_it.py::test_it | exit | - | crash | 1 crash"]
    run_shards(suite.write("def test_it(): pass"), [], ["-otorchguard_exit_timeout=0"])
    assert "did not check the kind exit" in merge("reports/*.json", BASELINE)[1]
    assert "1 stale baseline entry" in merge("reports/0.json", BASELINE)[1]


def test_leak_that_fails_each_rerun_is_counted_once(suite, merge):
    suite.write("import functools\n@functools.cache\ndef log(): return open(__file__)\ndef test_it(): log()")
    suite.guarded("-ppytest_rerunfailures", "--reruns=2")
    merge("report.json", BASELINE, UPDATE)
    assert entries(suite) == ["* | fd | test_it.py | log | 1 file | kept by log()"]


def test_killed_run_fails_the_merge_by_name(suite, merge):
    run_shards(suite.write("import os\ndef test_a(): pass\ndef test_b(): os._exit(1)"), ["-ktest_a"], [])
    status, output = merge("reports/*.json", "--strict")
    assert (status, output.splitlines()[-1].partition("FAILED: ")[2]) == (1, "1 incomplete run (reports/1.json)")
    assert "1 test guarded" in output
    assert "switched off" not in output


def test_secret_stays_out_of_the_report_and_the_entry_still_matches(suite, merge):
    suite.setenv("DB_PASSWORD", "mariadb")
    source = "import pytest\nKEPT = []\n@pytest.mark.parametrize('word', ['x', 'maria' + 'db'])\n"
    suite.write(source + "def test_it(word):\n    if word[1:]: KEPT.append(open('pytest.ini'))", "mariadb/test_it.py")
    assert "mariadb]" not in json.dumps(suite.guarded().report)
    merge("report.json", BASELINE, UPDATE)
    assert entries(suite)[0].startswith("mariadb/test_it.py::test_it[***] |")


def test_command_imports_neither_torch_nor_pytest(suite):
    suite.write(SHARD, "shard.json").write("1 / 0", "torch.py").write("1 / 0", "pytest.py")
    suite.setenv("GITHUB_ACTIONS", "true")
    suite.setenv("GITHUB_WORKSPACE", str(suite.path))
    result = suite.command(sys.executable, "-m", "pytest_torchguard", "merge", "shard.json", "--html=all.html")
    assert (result.status, (suite.path / "all.html").exists()) == (1, True)
    assert "KEPT.append(open(__file__))" in result.output
    assert "\n::error file=tests/test_it.py,line=4,title=torchguard[fd]::" in result.output


@pytest.mark.parametrize(
    "data",
    [SHARD.encode(), SHARD.encode("utf-16"), SHARD.encode("utf-8-sig"), SHARD.replace("tests/", "tests\\\\").encode()],
    ids=["as written", "utf-16", "bom", "backslashes"],
)
def test_stored_report_of_a_shard(suite, merge, data):
    (suite.path / "shard.json").write_bytes(data)
    suite.write(f"torchguard baseline, format 3\n{STALE}", "known.txt")
    assert (merge("shard.json", BASELINE, UPDATE)[0], entries(suite)) == (0, [ENTRY])


def test_report_of_the_first_release_opens_and_confirms_nothing(suite, merge):
    stale = STALE.replace("tests/", "")
    suite.write(f"torchguard baseline, format 3\n{stale}", "known.txt")
    old = str(SAMPLES / "report-1.json")
    assert merge(old, BASELINE)[0] == 1
    status, output = merge(old, BASELINE, UPDATE, "--strict")
    assert (status, entries(suite)) == (0, [stale, ENTRY.replace("tests/", "")])
    assert "report-1.json does not say which tests ran" in output


def test_order_and_repeats_make_no_difference_and_a_merged_report_merges_again(suite, merge):
    run_shards(suite.write(LEAK), ["-kleaks"], ["-kclean"])
    shutil.copy("reports/0.json", "reports/0 (copy).json")
    outputs = [
        (merge(*reports, "--json=all.json"), Path("all.json").read_text())
        for reports in (["reports/0.json", "reports/1.json"], ["reports/1.json", "./reports/*.json"])
    ]
    assert outputs[0] == outputs[1]
    report = json.loads(outputs[0][1])
    assert [each["name"] for each in report["runs"]] == ["reports/0.json", "reports/1.json"]
    assert (report["guarded"], [each["runs"] for each in report["findings"]]) == (2, [["reports/0.json"]])
    assert "2 tests guarded, 1 leak" in merge("all.json")[1]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "is damaged, or is not JSON"),
        (SHARD[:500], "is damaged, or is not JSON"),
        ("[" * 100_000, "is damaged, or is not JSON"),
        ("[]", "is not a report"),
        ('{"format": 1, "files": {}}', "is not a report"),
        (SHARD.replace('"format": 1', '"format": 2'), "has format 2, which needs a newer"),
        (SHARD.replace('"complete"', '"done"'), "is damaged: it lacks the field 'complete'"),
        (SHARD.replace('"complete": true', '"complete": "no"'), "is damaged: expected bool, not 'no'"),
        (SHARD.replace('"severity": "fail"', '"severity": "bad"'), "is damaged: expected 'fail' or"),
        (SHARD.replace('"kind": "fd"', '"kind": "gpu"'), "is damaged: 'gpu' is not a kind"),
        (SHARD.replace('"number": 1', '"number": -1'), "is damaged: a finding has no owner, or a count"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_report_is_named_and_nothing_is_written(suite, merge, text, error):
    suite.write(SHARD, "shard.json").write(text, "bad.json")
    before = set(suite.path.iterdir())
    status, output = merge("shard.json", "bad.json", BASELINE, UPDATE, "--json=all.json", "--html=all.html")
    assert (status, set(suite.path.iterdir())) == (2, before)
    assert output.startswith(f"torchguard: error: bad.json {error}")


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["reports/*.json"], "reports/*.json: no such report"),
        (["."], ". is a folder"),
        ([UPDATE], "--update-baseline needs --baseline"),
        ([BASELINE], "no such baseline. Create it with --update-baseline"),
        (["--json=shard.json"], "shard.json is one of the reports to merge"),
        (["--json=all", "--html=all"], "all is the file of --json"),
    ],
)
def test_wrong_argument(suite, merge, args, error):
    suite.write(SHARD, "shard.json")
    status, output = merge("shard.json", *args)
    assert (status, error in output, (suite.path / "shard.json").read_text()) == (2, True, SHARD)
