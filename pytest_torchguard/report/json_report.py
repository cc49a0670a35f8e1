"""The JSON report."""

from __future__ import annotations

import contextlib
import json

from pytest_torchguard.model import Run, to_plain
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.advice import fix_for

FORMAT = 1


def _versions() -> dict[str, str]:
    import platform
    from importlib import metadata  # 2 MB that a watcher with no report to write does without

    versions = {"python": platform.python_version()}
    for name in "pytest-torchguard", "pytest", "torch":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def render_json(run: Run, settings: Settings) -> str:
    report = {
        "format": FORMAT,
        "complete": run.complete,
        "report_only": settings.report_only,
        "guarded": run.guarded,
        "exit": run.exit,
        "findings": [{**to_plain(finding), "fix": fix_for(finding)} for finding in run.findings],
        "stale": run.stale,
        "switched_off": run.faults,
        "versions": _versions(),
    }
    return json.dumps(report, indent=1) + "\n"
