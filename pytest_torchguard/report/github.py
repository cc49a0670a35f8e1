"""GitHub Actions annotations."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_torchguard.model import Finding, file_of, printable
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.source_files import is_in_project


def _data(text: str) -> str:
    return "%0A".join(printable(line).replace("%", "%25") for line in text.split("\n"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def annotation_lines(findings: Iterable[Finding], settings: Settings) -> Iterator[str]:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", settings.root))
    for finding in findings:
        if finding.severity != "fail" and not finding.victim:
            continue
        properties = {}
        file, line = finding.origin[:2] if finding.origin else (file_of(finding.owner.name), 0)
        path = settings.root / file
        # A merge may not have the files.
        is_file = path.is_file() or (finding.runs and is_in_project(file) and path.suffix == ".py")
        if is_file and path.is_relative_to(workspace):
            properties["file"] = path.relative_to(workspace).as_posix()
            properties |= {"line": str(line)} if line else {}
        properties["title"] = f"torchguard[{finding.kind}]"
        listed = ",".join(f"{name}={_property(value)}" for name, value in properties.items())
        text = f"{finding.owner.name}: {finding.summary}\n{finding.fix}"
        level = "notice" if finding.victim else "warning" if settings.report_only else "error"
        yield f"::{level} {listed}::{_data(text)}"
