"""What a merge concludes from its runs, without a pytest run. Each goes through its JSON report."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import CacheSlot, Count, Coverage, Fault, Finding, Frame, Owner, Run
from pytest_torchguard.policy.merging import merged
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.policy.staleness import review
from pytest_torchguard.policy.verdict import why_it_fails
from pytest_torchguard.report.json_report import render
from pytest_torchguard.report.stored import parse

TESTS = ["t.py::test_a[0]", "t.py::test_a[1]", "t.py::test_b", "t.py::test_c"]
OF_A, OF_CASE, OF_B, OF_FIXTURE, OF_ANYONE = ENTRIES = [
    f"{owner} | fd | t.py | start | 1 file"
    for owner in ("t.py::test_a", "t.py::test_a[0]", "t.py::test_b", "t.py::fixture", "*")
]


def leak(owner="t.py::test_b", number=1, *, line=1, slot=None, severity="fail", file="t.py", function="start"):
    frame = Frame(file, line, function)
    owner = Owner("test" if "::test" in owner else "fixture", owner)
    return Finding(
        "fd", severity, owner, "", "file", frame, (frame,), counts=(Count(number, severity == "warn", slot),)
    )


def run(results="pppp", *checks, tests=TESTS, **coverage):
    """`results` has a letter for each test. Each check is a finding, or a list of them."""
    words = {"p": "passed", "s": "skipped", "f": "failed", "u": "unguarded", "-": "not run"}
    tests = {test: words[letter] for test, letter in zip(tests, results, strict=True)}
    coverage = {"collected": {".", "t.py"}, "fixtures": {"t.py::fixture"}, "kinds": set(KINDS), **coverage}
    policy = Policy(Settings(Path()))
    findings = [each for check in checks for each in policy.conclude(check if type(check) is list else [check])]
    guarded = sum(letter in "psf" for letter in results)
    return Run(findings, guarded=guarded, coverage=Coverage(tests, **coverage), exit="clean", complete=True)


class Project:
    def __init__(self, folder):
        self.path = folder / "known.txt"
        self.has()

    def has(self, *lines):
        self.path.write_text("\n".join(["torchguard baseline, format 3", *lines]))
        return self

    def merge(self, *runs, **flags):
        self.settings = Settings(self.path.parent, **{"baseline": self.path, "flag_prefix": "--", **flags})
        policy = Policy(self.settings)
        stored = {f"{n}.json": parse(render(each, self.settings).encode(), "") for n, each in enumerate(runs)}
        whole = merged(stored, policy)
        if policy.baseline:
            whole.baseline = review(whole, policy, KINDS)
        return whole

    def verdict(self, *runs, **flags):
        return why_it_fails(self.merge(*runs, **flags), self.settings)

    def update(self, *runs):
        self.merge(*runs, update_baseline=True)
        return self.path.read_text().splitlines()[1:]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("results", "stale", "reason"),
    [
        (["p-p-", "-p-p"], ENTRIES, None),
        (["ssss", "pppp"], ENTRIES, None),
        (["uupp", "ppuu"], ENTRIES, None),
        (["p-p-", "-p-p"] * 2, ENTRIES, None),
        (["pp--", "--pp", "p---", "-p--", "--pp"], ENTRIES, None),  # legs that are split differently
        (["pp--", "--pp", "p---"], ENTRIES, None),  # a leg that repeats a few tests
        (["p-p-"], [OF_CASE, OF_B], "t.py::test_a[1] ran in no report"),
        (["pspp", "pspp"], [OF_CASE, OF_B], "t.py::test_a[1] was skipped"),
        (["pupp"], [OF_CASE, OF_B], "t.py::test_a[1] was not guarded"),
        (["pppp", "pfpp"], [OF_CASE, OF_B], "t.py::test_a[1] failed"),
        (["p-p-", "-p-p", "p-p-"], [OF_CASE, OF_B], "t.py::test_a[1] is in a shard that one leg lacks"),
    ],
)
def test_entry_is_stale_if_the_runs_together_covered_its_owner(project, results, stale, reason):
    found = project.has(*ENTRIES).merge(*map(run, results)).baseline
    assert set(found.stale) == set(stale)
    assert found.unconfirmed == {entry: reason for entry in ENTRIES if entry not in stale}


@pytest.mark.parametrize(
    "linux",
    [
        [run()],
        [run("pp--", shard=(1, 2)), run("--pp", shard=(2, 2))],
        [run("pppp", selection="-m 'not mps'", shard=(1, 1))],
    ],
    ids=["not split", "split otherwise", "another selection"],
)
def test_numbers_show_which_shard_a_leg_lacks_also_through_a_second_merge(project, linux):
    mac = [run("pp--", shard=(1, 3)), run("--p-", shard=(2, 3)), run("---p", shard=(3, 3))]
    assert project.has(OF_A, OF_B).merge(*linux, *mac).baseline.stale == [OF_A, OF_B]
    for runs in mac[::2], [project.merge(*mac[::2])]:
        whole = project.merge(*linux, *runs)
        assert whole.baseline.stale == [OF_A]
        assert "1 test ran in no report of one leg, such as t.py::test_b" in whole.unchecked


@pytest.mark.parametrize("numbers", [(None, None), ((1, 2), (2, 2))])
def test_leg_that_skips_a_file_lacks_no_shard(project, numbers):
    first, second = numbers
    linux = run("pp--", shard=first), run("--pp", shard=second)
    mac = run("p-", tests=TESTS[:2], shard=first), run("-p", tests=TESTS[:2], shard=second)
    assert set(project.has(*ENTRIES).merge(*linux, *mac).baseline.stale) == set(ENTRIES)


def test_fixture_may_have_a_user_in_the_missing_shard(project):
    first = run("p-", tests=["t.py::test_b", "u.py::test_imports_it"], shard=(1, 2))
    assert project.has(OF_B, OF_FIXTURE).update(first) == [OF_FIXTURE]


def test_entries_of_a_false_cache_stay_though_no_shard_has_two_of_its_tests(project):
    slot = CacheSlot(Frame("t.py", 1, "start"), "LAST", ("LAST",), "cache")
    runs = run("ppp-", leak(slot=slot)), run("---p", leak("t.py::test_c", slot=slot))
    both = [OF_B, OF_B.replace("test_b", "test_c")]
    assert project.has(*both).update(*runs) == both
    assert project.has(OF_B).update(*runs) == [f"{OF_ANYONE} | kept by LAST"]


def test_legs_that_choose_by_a_mark_are_not_taken_for_shards(project):
    on_gpus = [run("p---", selection="-m gpu")] * 2
    assert set(project.has(*ENTRIES).merge(run("pp--"), run("--pp"), *on_gpus).baseline.stale) == set(ENTRIES)


def test_cases_are_told_apart_by_name_and_not_by_number(project):
    mac, linux = (
        run(results, tests=["t.py::test_a[cpu]", f"t.py::test_a[{device}]"])
        for results, device in [("pp", "mps"), ("p-", "cuda")]
    )
    assert project.has(OF_A).merge(mac, linux).baseline.unconfirmed == {OF_A: "t.py::test_a[cuda] ran in no report"}


def test_entry_that_one_leg_needs_is_kept(project):
    assert project.has(OF_A, OF_B).update(run(), run("pppp", leak())) == [OF_B]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"complete": False}, "1.json is incomplete"),
        ({"coverage": None}, "1.json does not say which tests ran"),
        ({"coverage": run(kinds={"thread"}).coverage}, "1.json did not check the kind fd"),
        ({"coverage": run(left_out={"t.py": "failed"}).coverage}, "t.py failed to collect"),
    ],
)
def test_one_doubtful_run_confirms_nothing_and_lowers_no_count(project, change, reason):
    runs = run("pppp", leak()), replace(run(), **change)
    nine = OF_B.replace("1 file", "9 file")
    assert project.has(OF_A, nine).merge(*runs).baseline.unconfirmed == {OF_A: reason}
    assert project.update(*runs) == [OF_A, nine]


def test_shards_by_path_cover_the_suite_once_each_folder_is_collected(project):
    first = run(left_out={"slow": "not run"})
    second = run("p", tests=["slow/t.py::test"], collected={".", "slow", "slow/t.py"}, left_out={"t.py": "not run"})
    alone = project.has(OF_ANYONE).merge(first)
    assert alone.baseline.unconfirmed == {OF_ANYONE: "no report collected all of slow"}
    assert alone.unchecked == {"no report collected all of slow"}
    assert project.merge(first, second).baseline.stale == [OF_ANYONE]


@pytest.mark.parametrize(
    ("results", "deleted", "is_stale"),
    [
        ("p---", {"t.py::test_old": True}, True),
        ("pppp", {"t.py::test_old": False}, False),
        ("pppp", {}, True),
        ("ppps", {}, False),
    ],
)
def test_owner_that_no_run_collected_is_judged_by_what_the_runs_saw_in_the_source(project, results, deleted, is_stale):
    entry = OF_B.replace("test_b", "test_old")
    assert project.has(entry).merge(run(results, deleted=deleted)).baseline.stale == [entry] * is_stale


def test_missing_tests_are_counted_and_the_others_once(project):
    whole = project.merge(run("p-p-"), run("p-p-"))
    assert (whole.guarded, whole.unchecked) == (2, {"2 tests ran in no report, such as t.py::test_a[1]"})


def test_shared_finding_stands_once_as_its_largest(project):
    library = "site-packages/lib.py"
    whole = project.merge(run("pppp", leak(line=5, file=library)), run(), run("pppp", leak(number=3, file=library)))
    assert [(each.runs, each.counts[0].number) for each in whole.findings] == [(("0.json", "2.json"), 3)]


def test_findings_that_a_run_shows_apart_stay_apart(project):
    twice = run("pppp", leak(), leak())
    assert [each.runs for each in project.merge(twice, twice).findings] == [("0.json", "1.json")] * 2


def test_count_is_the_most_of_one_check_on_any_leg(project):
    linux, mac = run("pppp", [leak(line=1), leak(line=2)]), run("pppp", leak(line=3))
    assert project.update(linux, mac) == [OF_B.replace("1 file", "2 file")]
    assert project.verdict(linux, mac) == []
    mac.repeats = [replace(leak(number=5, line=3), check=(0,))]  # what another worker has found
    assert project.verdict(linux, mac) == ["1 leak"]


def test_lines_of_a_fixture_add_up_over_shards(project):
    runs = run("pp--", leak("t.py::fixture", line=1)), run("--pp", leak("t.py::fixture", line=2))
    assert project.update(*runs) == [OF_FIXTURE.replace("1 file", "2 file")]


def test_merge_judges_by_its_own_baseline_or_else_by_that_of_the_run(project):
    accepted = run()
    accepted.findings = Policy(Settings(Path(), baseline=project.has(OF_B).path)).conclude([leak()])
    assert project.has().verdict(accepted) == ["1 leak"]
    assert project.verdict(accepted, baseline=None) == []
    assert project.has(OF_B).verdict(run("pppp", leak())) == []


@pytest.mark.parametrize(
    ("part", "always", "if_strict"),
    [
        (run(), [], []),
        (run("uuuu"), ["no test was guarded"], []),
        (replace(run(), complete=False), ["1 incomplete run (0.json)"], []),
        (replace(run(), exit="bad"), ["a bad exit with no finding (0.json)"], []),
        (run("pppp", leak(severity="warn")), [], ["--strict refuses 1 warning"]),
        (run("ppfp", replace(leak(severity="warn"), ruled_severity="fail")), [], []),
        (replace(run(), faults={"fd": Fault("")}), [], ["--strict refuses 1 unfinished check (fd)"]),
        (replace(run(), unseen_exit="an xdist worker is remote"), [], []),
    ],
)
def test_what_fails_a_merge(project, part, always, if_strict):
    part.findings = [replace(each, failed_anyway=each.ruled_severity == "fail") for each in part.findings]
    assert (project.verdict(part), project.verdict(part, strict=True)) == (always, always + if_strict)


def test_update_writes_no_entry_for_a_crash_with_no_name(project):
    crash = run("pppp", Finding("exit", "fail", Owner("session", "session"), "", "crash", why_no_entry="no name"))
    assert (project.update(crash), project.verdict(crash, update_baseline=True)) == ([], ["1 leak"])


CASES = [f"t.py::test_{name}[{case}]" for name in "ab" for case in range(3)]


def shard(numbers, behaviours):
    """A cache's slot is filled by the first of the shard's tests to use it."""
    checks, filled = [], set()
    for number in numbers:
        files, key = behaviours[number]
        found = [leak(CASES[number], files)] if files else []
        if key and key not in filled:
            filled.add(key)
            filler = Frame("t.py", 9, f"use_{CASES[number][11]}")
            slot = CacheSlot(filler, f"POOLS[{key}]", ("POOLS", f"POOLS[{key}]"), "cache")
            found.append(leak(CASES[number], slot=slot, line=9, function="cached"))
        checks.append(found)
    return run(["p" if number in numbers else "-" for number in range(len(CASES))], *checks, tests=CASES)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@example([(0, 1), (0, 2), (0, 3)] * 2, [0, 0, 0, 1, 1, 1])  # in each test, every case fills a slot of its own
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), min_size=6, max_size=6),
    st.lists(st.integers(0, 3), min_size=6, max_size=6),
)
def test_any_split_gives_the_baseline_of_one_whole_run(tmp_path_factory, behaviours, shard_of):
    project = Project(tmp_path_factory.getbasetemp())
    whole = project.has(OF_A).update(shard(range(6), behaviours))
    shards = [shard([n for n in range(6) if shard_of[n] == each], behaviours) for each in range(4)]
    assert project.has(OF_A).update(*shards) == whole
    assert project.verdict(*shards, strict=True) == []
    assert project.update(*shards) == project.update(shard(range(6), behaviours)) == whole
