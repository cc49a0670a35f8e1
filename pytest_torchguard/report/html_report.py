"""The HTML report: one file that draws its data with no library and no network."""

import collections
import json
from pathlib import Path
from typing import Any

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import BaselineReview, Finding, Level, Run, Sample, function_key
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.policy.verdict import why_it_fails
from pytest_torchguard.report.message import headline, message
from pytest_torchguard.report.summary import totals
from pytest_torchguard.report.versions import versions_of

_SERIES = {kind.name: kind.timeline_title for kind in KINDS.values() if kind.timeline_title}


def _without_a_sample(findings: list[Finding], samples: list[Sample]) -> dict[int, list[int]]:
    """What was found only at the end of the run goes on the sample of its test, or of its function's last case."""
    placed = {identity for sample in samples for identity in sample.findings}
    last = {name: number for number, each in enumerate(samples) for name in (each.test, function_key(each.test))}
    indexes = collections.defaultdict(list)
    for index, finding in enumerate(findings):
        if finding.identity not in placed and finding.owner.name in last:
            indexes[last[finding.owner.name]].append(index)
    return indexes


def _verdict(run: Run, settings: Settings) -> tuple[str, str]:
    """Its colour, and its words. A test that fails on its own account is pytest's to report."""
    unfinished = [] if run.complete or run.parts else ["the run did not reach its end"]
    if reasons := why_it_fails(run, settings):
        return "fail", f"Failed: {'; '.join(reasons + unfinished)}"
    if unfinished:
        return "fail", f"Incomplete: {unfinished[0]}"
    if not run.guarded:
        return "warn", "No test was guarded"
    if reasons := why_it_fails(run, settings._replace(report_only=False)):
        return "warn", f"Report only. It would fail for {'; '.join(reasons)}"
    return "pass", "Passed: no finding fails it"


def _state(run: Run) -> str:
    return "; ".join(["complete" if run.complete else "incomplete", *sorted(run.unchecked)])


def _listed(versions: dict[str, str]) -> str:
    return "; ".join(f"{name} {version}" for name, version in versions.items())


def _new_name(entry: str, review: BaselineReview) -> str:
    return f"looks renamed to {review.renamed[entry]}" if entry in review.renamed else ""


def render(run: Run, settings: Settings) -> str:
    shown, review = [*run.findings, *run.notes], run.baseline
    indexes = {finding.identity: index for index, finding in enumerate(shown)}
    workers: dict[str, dict[str, Any]] = {}
    at_the_end = _without_a_sample(shown, run.samples)
    for number, sample in enumerate(run.samples):
        worker = workers.setdefault(sample.worker, {"tests": [], "levels": {}, "reserved": {}, "steps": {}})
        if own := [indexes[identity] for identity in sample.findings if identity in indexes] + at_the_end[number]:
            worker["steps"][len(worker["tests"])] = own
        for kind in _SERIES:
            level = sample.levels.get(kind, Level(0))
            worker["levels"].setdefault(kind, []).append(level.used)
            if level.reserved and kind not in worker["reserved"]:
                worker["reserved"][kind] = [0] * len(worker["tests"])
            if kind in worker["reserved"]:
                worker["reserved"][kind].append(level.reserved)
        worker["tests"].append(masked(sample.test))
    data = {
        "verdict": _verdict(run, settings),
        "totals": masked(f"{totals(run, settings)}; exit {run.exit}"),
        "versions": _listed(versions_of(run)),
        "runs": [
            [name, _state(part), part.guarded, len(part.findings), part.exit, _listed(part.versions)]
            for name, part in run.parts.items()
        ],
        "failures": [[masked(test.nodeid), masked(test.text)] for test in run.failures],
        "entries": {
            "Stale baseline entries": [[entry, _new_name(entry, review)] for entry in review.stale],
            "Added to the baseline": [[entry, ""] for entry in review.added],
            "Removed from the baseline": [[entry, _new_name(entry, review)] for entry in review.removed],
            "Baseline entries that can't be confirmed as stale": list(review.unconfirmed.items()),
        },
        "series": _SERIES,
        "bytes": [kind.name for kind in KINDS.values() if kind.counts_bytes],
        "workers": dict(sorted(workers.items(), key=lambda item: (len(item[0]), item[0]))),
        "findings": [
            {
                "severity": finding.severity,
                "kinds": sorted({finding.kind, *(resource.kind for resource in finding.resources)}),
                "owner": masked(finding.owner.name),
                "headline": headline(finding),
                "runs": finding.runs,
                "message": message(finding, settings),
            }
            for finding in shown
        ],
    }
    # With no "<" in it, nothing from a test can end the script element. The page sets only textContent.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
    return page.replace("@DATA@", embedded)
