"""Comparing the baseline with what was found: by one run, by all ranks, or by the runs of a merge."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_torchguard.model import BaselineReview, Coverage, Finding, Run
from pytest_torchguard.policy.baseline import Baseline, read_baseline
from pytest_torchguard.policy.coverage import Covered
from pytest_torchguard.policy.entries import UNCOUNTED, Entry, items_of
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.updating import update
from pytest_torchguard.system.files import folder_locked


def review(run: Run, policy: Policy, kinds: Collection[str]) -> BaselineReview:
    """Judge the entries of these kinds. If an update was asked for, rewrite the file."""
    assert policy.baseline
    coverage = run.coverage or Coverage()
    covered, items = Covered(coverage), items_of([*run.findings, *run.repeats])
    needed = {entry for item in items for entry in policy.baseline.needed_by(item)}

    def doubt(entry: Entry) -> str:
        if entry.kind not in coverage.kinds:
            return _why_unchecked(run, entry.kind)
        return "" if covered.is_deleted(entry) else covered.gap(entry)

    def seen_whole(entry: Entry) -> bool:
        # Whoever fills a cache sees all of it.
        is_filled = entry.is_for_cache and entry.most == UNCOUNTED
        return entry.kind in kinds and entry.kind in coverage.kinds and (is_filled or not covered.gap(entry))

    doubts = {entry: doubt(entry) for entry in sorted(policy.baseline.entries.keys() - needed) if entry.kind in kinds}
    stale = [entry for entry, why in doubts.items() if not why]
    result = BaselineReview(unconfirmed={str(entry): why for entry, why in doubts.items() if why})
    wanted = [item for item in items if _wants_entry(item.finding)]
    baseline, new_names = policy.baseline, {}
    if policy.settings.update_baseline and policy.settings.baseline:
        with _updating(policy.settings.baseline) as baseline:
            before = set(baseline.entries)
            new_names = update(baseline, wanted, stale, covered, seen_whole)
        result.added = [str(entry) for entry in sorted(baseline.entries.keys() - before)]
        result.removed = [str(entry) for entry in sorted(before - baseline.entries.keys())]
    elif stale:
        result.stale = [str(entry) for entry in stale]
        new_names = update(replace(baseline), wanted, stale, covered, seen_whole)  # on a copy, for the hints
    result.renamed = {str(old): str(new) for old, new in new_names.items()}
    uncounted = (entry for entry in baseline.entries if entry.most == UNCOUNTED)
    result.uncounted = sum(entry.kind in kinds or not policy.settings.update_baseline for entry in uncounted)
    return result


def _wants_entry(finding: Finding) -> bool:
    return finding.accepted_by == "baseline" or not (finding.accepted_by == "rule" or finding.why_no_entry)


def _why_unchecked(run: Run, kind: str) -> str:
    for name, part in run.parts.items():
        if not part.complete:
            return f"{name} is incomplete"
        if part.coverage is None:
            return f"{name} does not say which tests ran"
        if part.guarded and kind not in part.coverage.kinds:
            return f"{name} did not check the kind {kind}"
    return f"the kind {kind} was not checked"


@contextlib.contextmanager
def _updating(path: Path) -> Iterator[Baseline]:
    """Read the baseline anew, and write it afterwards. No other process does so in between."""
    with folder_locked(path.parent):  # an update replaces the file, and a lock file would litter the project
        baseline = read_baseline(path) if path.exists() else Baseline()
        yield baseline
        baseline.write(path)
