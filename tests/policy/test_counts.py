"""What a baseline's counts accept, and what an update writes, without a pytest run."""

import itertools
from dataclasses import replace

import pytest

from pytest_torchguard.model import CacheSlot, Count, Coverage, Finding, Frame, Owner, Run, case_key
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.policy.staleness import review

HEADER = "torchguard baseline, format 3"
PLACE = "t.py::test | process | t.py | start"


def found(number=1, subject="process", *, case="", line=1, warns=False, slot=None, kind="process", test="test"):
    frame = Frame("t.py", line, "start")
    owner, counts = Owner("test", f"t.py::{test}{case}"), (Count(number, warns, slot),)
    return Finding(kind, "warn" if warns else "fail", owner, "", subject, frame, (frame,), counts=counts)


def slot(key, sort="cache"):
    return CacheSlot(Frame("t.py", 1, "start"), f"POOLS[{key}]", ("POOLS", f"POOLS[{key}]"), sort)


class Project:
    def __init__(self, folder):
        self.path = folder / "known.txt"
        (folder / "t.py").write_text("def test(): ...\ndef test_b(): ...")

    def has(self, *lines):
        self.path.write_text("\n".join([HEADER, *lines]))
        return self

    def policy(self, **settings):
        return Policy(Settings(self.path.parent, baseline=self.path, **settings))

    def gate(self, *findings):
        return self.policy().conclude(list(findings))

    def update(self, *checks, clean=(), left_out=0):
        """Each check is a list of findings. `left_out` cases of `test` did not run."""
        policy, kinds = self.policy(update_baseline=True), {"process", "state"}
        passed = [case_key(check[0].owner.name) for check in checks] + [f"t.py::test{case}" for case in clean]
        tests = dict.fromkeys(passed, "passed") | {f"t.py::test[left{n}]": "not run" for n in range(left_out)}
        findings = [finding for check in checks for finding in policy.conclude(check)]
        review(Run(findings, coverage=Coverage(tests, kinds=kinds)), policy, kinds)
        return self.path.read_text().splitlines()[1:]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).has()


@pytest.mark.parametrize(
    ("amounts", "findings", "refused"),
    [
        (["2 process"], [found(2)], []),
        (["2 process"], [found(1)], []),
        (["2 process"], [found(3)], [0]),
        (["2 process"], [found(1), found(2, line=2)], [0, 1]),
        (["* process"], [found(200)], []),
        (["* process"], [found(1, "pool")], [0]),
        (["*"], [found(200, "pool")], []),
        (["1 zombie"], [found()], [0]),
        (["1 process"], [found(1, "zombie")], []),
        (["1 zombie", "2 process"], [found(2, "zombie"), found()], []),
        (["1 zombie", "1 process"], [found(3, "zombie"), found()], [0]),
        (["1 process (warning)"], [found()], [0]),
        (["1 process"], [found(warns=True)], []),
        (["1 process", "2 process"], [found(3)], [0]),
    ],
)
def test_what_a_count_accepts(project, amounts, findings, refused):
    concluded = project.has(*(f"{PLACE} | {amount}" for amount in amounts)).gate(*findings)
    assert [index for index, finding in enumerate(concluded) if finding.severity != "accepted"] == refused


def test_message_has_what_is_accepted_and_what_was_found(project):
    first, _ = project.has(f"{PLACE} | 2 process").gate(found(1), found(2, line=2))
    assert dict(first.details)["baseline"] == f"accepts  {PLACE} | 2 process\nfound    {PLACE} | 3 process"
    (other,) = project.has("t.py::test[a] | process | t.py | start | 1 process").gate(found(case="[b]"))
    assert dict(other.details)["baseline"].startswith("accepts  t.py::test[a] |")
    assert project.gate(found(test="test_b"))[0].details == ()


def test_count_is_the_most_of_one_check_in_any_order(project):
    checks = [found(2, case="[a]"), found(1, case="[a]", line=2)], [found(2, case="[b]")], [found(1, case="[c]")]
    for order in itertools.permutations(checks):
        assert project.has().update(*order) == [f"{PLACE} | 3 process"]


def test_owner_has_its_id_only_beside_a_clean_case(project):
    assert project.update([found(case="[a/b::c]@gpu")], clean=["[b]"]) == [
        "t.py::test[a/b::c] | process | t.py | start | 1 process"
    ]
    assert [project.gate(found(case=case))[0].severity for case in ("[a/b::c]", "[b]")] == ["accepted", "fail"]
    assert project.update([found(case="[a/b::c]")], [found(case="[b]")]) == [f"{PLACE} | 1 process"]


def test_partial_update_does_not_widen_an_entry_to_clean_cases(project):
    project.update([found(case="[a]")], clean=["[b]", "[c]"])
    assert [line.split()[0] for line in project.update([found(case="[b]")], left_out=2)] == [
        "t.py::test[a]",
        "t.py::test[b]",
    ]


def test_state_has_no_id_since_the_first_case_hides_the_others(project):
    (line,) = project.update([found(1, "default_dtype", case="[a]", kind="state", warns=True)], clean=["[b]"])
    assert line == "t.py::test | state | t.py | start | 1 default_dtype (warning)"


@pytest.mark.parametrize(
    ("before", "left_out", "after"),
    [(" | 9 process", 0, " | 2 process"), (" | 9 process", 1, " | 9 process"), (" | 1 process", 1, " | 2 process"),
     (" | * process", 0, " | * process"), ("", 0, " | 2 process"), ("", 1, "")],
)  # fmt: skip
def test_update_lowers_or_adds_a_count_only_after_all_cases(project, before, left_out, after):
    project.has("# why", f"{PLACE}{before}  # who")
    assert project.update([found(2)], left_out=left_out) == ["# why", f"{PLACE}{after}  # who"]


def test_entry_for_anyone_stays_so_and_gets_a_count(project):
    project.has("* | process | t.py | start")
    assert project.update([found(2)], [found(5, test="test_b")]) == ["* | process | t.py | start | 5 process"]


def test_slot_that_is_filled_twice_is_no_cache(project):
    lines = project.update([found(slot=slot(1))], [found(slot=slot(1, "refilled"), test="test_b")])
    assert [line.split()[0] for line in lines] == ["t.py::test", "t.py::test_b"]


def test_new_case_may_fill_its_own_slot_but_not_two(project):
    project.update(*([found(case=f"[{key}]", slot=slot(key))] for key in (1, 2)))
    assert project.gate(found(case="[3]", slot=slot(3)))[0].severity == "accepted"
    assert project.gate(found(slot=slot(3), test="test_b"))[0].severity == "fail"
    assert project.gate(found(slot=slot(1), test="test_b"))[0].severity == "accepted"
    two = replace(found(case="[1]"), counts=(Count(1, False, slot(4)), Count(1, False, slot(1))))
    assert project.gate(two)[0].severity == "fail"
