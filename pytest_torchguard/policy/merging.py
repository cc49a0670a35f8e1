"""Making one run of many: the shards and legs of a CI matrix, or the ranks of a launcher."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import (
    OF_BASELINE,
    Coverage,
    Fault,
    Finding,
    Owner,
    Run,
    counted,
    first_few,
    grouped,
    without_group,
)
from pytest_torchguard.policy.coverage import combined, uncollected
from pytest_torchguard.policy.legs import short_of_a_leg
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.system.source_files import is_in_project, portable


def merged(parts: Mapping[str, Run], policy: Policy) -> Run:
    """`parts` are by name. Their findings are judged again, with this policy's baseline and flags."""
    parts = dict(sorted(parts.items()))
    runs = list(parts.values())
    whole = Run(parts=parts, complete=all(run.complete for run in runs), began=min(run.began for run in runs))
    _add_findings(whole, {name: list(_judged_again(run, policy)) for name, run in parts.items()})
    whole.coverage = coverage = _coverage(runs)
    exits = {run.exit for run in runs if run.guarded}
    whole.exit = "bad" if "bad" in exits else "clean" if exits == {"clean"} else "unwatched"
    whole.guarded = sum(result not in ("not run", "unguarded") for result in coverage.tests.values())
    whole.guarded += sum(run.guarded for run in runs if not run.coverage)

    for check, names in _by_value((name, run.faults) for name, run in parts.items()).items():
        whole.faults[check] = Fault(f"{parts[names[0]].faults[check].message} (in {first_few(names)})")
    for remark, names in _by_value((name, run.unchecked) for name, run in parts.items()).items():
        whole.unchecked.add(f"{remark} (in {first_few(names)})")
    whole.unchecked.update(_missing_tests(coverage))
    for name in dict.fromkeys(name for run in runs for name in run.versions):
        whole.versions[name] = ", ".join(sorted({run.versions[name] for run in runs if name in run.versions}))
    return whole


def _by_value(values_of: Iterable[tuple[str, Iterable[str]]]) -> dict[str, list[str]]:
    names = collections.defaultdict(list)
    for name, values in values_of:
        for value in values:
            names[value].append(name)
    return names


def _judged_again(run: Run, policy: Policy) -> Iterator[tuple[Finding, bool]]:
    """Each finding and note, and whether the run showed it."""
    shown = set(map(id, run.findings))
    for same in grouped([*run.findings, *run.repeats], lambda finding: finding.check).values():
        undecided = [_undecided(finding) if policy.baseline else finding for finding in same]
        concluded = policy.conclude(undecided, failed_anyway=any(finding.failed_anyway for finding in same))
        yield from ((new, id(old) in shown) for old, new in zip(same, concluded, strict=True))
    yield from ((note, True) for note in run.notes)


def _undecided(finding: Finding) -> Finding:
    """As it was before the run's own baseline, which the merge's replaces."""
    if finding.accepted_by in ("baseline", "update") and finding.ruled_severity:
        return replace(finding, severity=finding.ruled_severity, accepted_by=None, reason=None)
    return finding.with_row(OF_BASELINE, "")


def _add_findings(whole: Run, of_runs: Mapping[str, list[tuple[Finding, bool]]]) -> None:
    """One that several runs share is shown once, as the run that had the most of it described it."""
    same: dict[object, list[tuple[str, Finding]]] = collections.defaultdict(list)
    for name, findings in of_runs.items():
        earlier: collections.Counter[object] = collections.Counter()
        for finding, is_shown in findings:
            key = _the_same_anywhere(finding)
            earlier[key] += is_shown  # those that a run showed apart stay apart
            same[key, max(earlier[key], 1)].append((name, finding))
    for found in same.values():
        first, *others = sorted((finding for _, finding in found), key=_amount, reverse=True)
        whole.add(replace(first, runs=tuple(dict.fromkeys(name for name, _ in found))))
        whole.repeats += others if first.severity != "note" else ()


def _the_same_anywhere(finding: Finding) -> tuple[object, ...]:
    """A library's lines and folder differ between legs."""
    owner, origin = Owner(finding.owner.type, without_group(finding.owner.name)), finding.origin
    if origin and not is_in_project(origin.file):
        origin = origin._replace(file=portable(origin.file), line=0)
    return owner, finding.kind, finding.subject, finding.severity, origin, finding.victim


def _amount(finding: Finding) -> tuple[int, int]:
    return sum(count.number for count in finding.counts), finding.size


def _coverage(runs: Sequence[Run]) -> Coverage:
    parts = [run.coverage for run in runs if run.coverage]
    whole = combined(parts)
    whole.shard = None  # workers share one, but a merge is no shard
    whole.short_of_a_leg.update(short_of_a_leg(parts))
    # A run that broke off, or that does not say what it ran, may have needed any entry.
    if all(run.complete and run.coverage for run in runs):
        whole.kinds = set(KINDS).intersection(*(run.coverage.kinds for run in runs if run.coverage and run.guarded))
    return whole


def _missing_tests(coverage: Coverage) -> Iterator[str]:
    results = coverage.tests.items()
    if tests := [test for test, result in results if result == "not run"]:
        yield f"{counted(len(tests), 'test')} ran in no report, such as {tests[0]}"
    if tests := [test for test, result in results if result != "not run" and test in coverage.short_of_a_leg]:
        yield f"{counted(len(tests), 'test')} ran in no report of one leg, such as {tests[0]}"
    if paths := [name for name, result in coverage.left_out.items() if result == "not run"]:
        yield uncollected(paths)
    if paths := [name for name, result in coverage.left_out.items() if result == "failed"]:
        yield f"pytest failed to collect {first_few(paths)}"
