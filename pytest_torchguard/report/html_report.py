"""The HTML report: one file that draws its data with no library and no network."""

import json
from pathlib import Path
from typing import Any

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import Run
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.message import headline, message
from pytest_torchguard.report.summary import totals

_SERIES = {kind.name: kind.timeline_title for kind in KINDS.values() if kind.timeline_title}


def render(run: Run, settings: Settings) -> str:
    shown = [*run.findings, *run.notes]
    indexes = {finding.identity: index for index, finding in enumerate(shown)}
    workers: dict[str, dict[str, Any]] = {}
    for sample in run.samples:
        worker = workers.setdefault(sample.worker, {"tests": [], "levels": {}, "steps": {}})
        if own := [indexes[identity] for identity in sample.findings if identity in indexes]:
            worker["steps"][len(worker["tests"])] = own
        for kind in _SERIES:
            worker["levels"].setdefault(kind, []).append(sample.levels.get(kind, 0))
        worker["tests"].append(masked(sample.test))
    data = {
        "totals": f"{totals(run, settings)}; exit {run.exit}",
        "series": _SERIES,
        "bytes": [kind.name for kind in KINDS.values() if kind.counts_bytes],
        "workers": dict(sorted(workers.items(), key=lambda item: (len(item[0]), item[0]))),
        "findings": [
            {
                "severity": finding.severity,
                "kinds": sorted({finding.kind, *(resource.kind for resource in finding.resources)}),
                "owner": masked(finding.owner.name),
                "headline": headline(finding),
                "message": message(finding, settings),
            }
            for finding in shown
        ],
    }
    # With no "<" in it, nothing from a test can end the script element. The page sets only textContent.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = Path(__file__).with_name("timeline.html").read_text(encoding="utf-8")
    return page.replace("@DATA@", embedded)
