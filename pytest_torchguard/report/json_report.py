"""The JSON report."""

import contextlib
import json
import platform
from importlib import metadata

from pytest_torchguard.masking import masked
from pytest_torchguard.model import Finding, Run
from pytest_torchguard.policy.settings import Settings

FORMAT = 1


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in "pytest-torchguard", "pytest", "torch":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _plain(finding: Finding) -> dict[str, object]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "owner": {"type": finding.owner.type, "name": masked(finding.owner.name)},
        "origin": finding.origin and finding.origin._asdict(),
        "summary": finding.summary,
        "subject": finding.subject,
        "stack": [frame._asdict() for frame in finding.stack],
        "resources": [resource._asdict() for resource in finding.resources],
        "holder": finding.holder,
        "filled_at": finding.filled_at and finding.filled_at._asdict(),
        "details": dict(finding.details),
        "reason": finding.reason,
        "fix": finding.fix,
        "processes": [process._asdict() for process in finding.processes],
        "victim": masked(finding.victim) or None,
        "replay": finding.replay,
        "changed": finding.changed,
    }


def render(run: Run, settings: Settings) -> str:
    report = {
        "format": FORMAT,
        "complete": run.complete,
        "report_only": settings.report_only,
        "guarded": run.guarded,
        "exit": run.exit,
        "findings": [_plain(finding) for finding in run.findings],
        "notes": [_plain(note) for note in run.notes],
        "stale": run.stale,
        "switched_off": {check: masked(fault.message) for check, fault in run.faults.items()},
        "versions": _versions(),
    }
    return json.dumps(report, indent=1) + "\n"
