"""The HTML report: one file that draws its data with no library and no network."""

from __future__ import annotations

import json
from typing import Any

from pytest_torchguard.model import Run
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.message import headline, message
from pytest_torchguard.report.summary import totals

_SERIES = {
    "fd": "Descriptors",
    "process": "Processes",
    "thread": "Threads",
    "shm": "Shared objects",
    "cuda": "CUDA memory",
}


def render_html(run: Run, settings: Settings) -> str:
    from importlib import resources

    workers: dict[str, dict[str, Any]] = {}
    for sample in run.samples:
        worker = workers.setdefault(sample.worker, {"tests": [], "levels": {}, "steps": {}})
        if sample.findings:
            worker["steps"][len(worker["tests"])] = sample.findings
        for kind in _SERIES:
            worker["levels"].setdefault(kind, []).append(sample.levels.get(kind, 0))
        worker["tests"].append(sample.test)
    data = {
        "totals": f"{totals(run, settings)}; exit {run.exit}",
        "series": _SERIES,
        "workers": dict(sorted(workers.items(), key=lambda item: (len(item[0]), item[0]))),
        "findings": [
            {
                "severity": finding.severity,
                "kinds": sorted({finding.kind, *(resource.kind for resource in finding.resources)}),
                "owner": finding.owner.name,
                "headline": headline(finding),
                "message": message(finding, settings),
            }
            for finding in run.findings
        ],
    }
    # With no "<" in it, nothing from a test can end the script element. The page sets only textContent.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = resources.files("pytest_torchguard.report").joinpath("timeline.html").read_text(encoding="utf-8")
    return page.replace("@DATA@", embedded)
