"""The JSON report."""

import contextlib
import json
import platform

from pytest_torchguard.model import Run, to_plain
from pytest_torchguard.policy.settings import Settings

FORMAT = 1


def _versions() -> dict[str, str]:
    from importlib import metadata  # imported here, because it takes 2 MB in a watcher that may never need it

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
        "findings": [to_plain(finding) for finding in run.findings],
        "notes": [to_plain(note) for note in run.notes],
        "stale": run.stale,
        "switched_off": {check: fault.message for check, fault in run.faults.items()},
        "versions": _versions(),
    }
    return json.dumps(report, indent=1) + "\n"
