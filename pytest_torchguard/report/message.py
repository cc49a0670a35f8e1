"""The text of one finding."""

from __future__ import annotations

import linecache
import re
import textwrap
from pathlib import Path

from pytest_torchguard.model import Finding, Frame
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.advice import acceptance_for, fix_for, library_frame

_INDENT = " " * 14
_WIDTH = 100
_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"  # slow to compile, and a clean run never needs it
_VERBS = {"dataloader": "started", "process": "started", "thread": "started", "fd": "opened", "state": "set"}
_VERBS_BY_SUBJECT = {
    "worker_died": "stopped",
    "worker_gone": "raised",
    "ignored_error": "raised",
    "device": "set",
}


def printable(text: str) -> str:
    """Names from tests must not move the cursor, or begin a line that CI takes for a command."""
    return re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], text)


def place(frame: Frame) -> str:
    return f"{frame.file}:{frame.line} in {frame.function}"


def headline(finding: Finding) -> str:
    tag = {"fail": "", "warn": " warning", "accepted": " accepted"}[finding.severity]
    return printable(f"torchguard[{finding.kind}]{tag}: {finding.summary}")


def _row(label: str, text: str, *, wrap: bool = False) -> list[str]:
    lines = textwrap.wrap(text, _WIDTH - len(_INDENT), break_long_words=False) if wrap else [text]
    return [f"  {label if index == 0 else '':<11} {printable(line)}" for index, line in enumerate(lines)]


def _source(frame: Frame, root: Path) -> str:
    try:
        return linecache.getline(str(root / frame.file), frame.line).strip()[:_WIDTH]
    except Exception:  # the file system may be a fake, or have no descriptor to spare
        return ""


def message(finding: Finding, settings: Settings) -> str:
    lines = [headline(finding), ""]
    if finding.owner.type in ("fixture", "collection"):
        lines += _row(finding.owner.type, finding.owner.name)
    if origin := finding.origin:
        verb = _VERBS_BY_SUBJECT.get(finding.subject) or _VERBS.get(finding.kind, "made")
        lines += _row("set up at" if finding.kind == "exit" else f"{verb} at", place(origin))
        if source := _source(origin, settings.root):
            lines.append(f"{_INDENT}    {printable(source)}")
    if not settings.verbose and (frame := library_frame(finding)):
        lines += _row("through", place(frame))
    if settings.verbose:
        for index, frame in enumerate(finding.stack):
            lines += _row("" if index else "stack", place(frame))
    if finding.holder:
        lines += _row("kept by", finding.holder)
    for label, text in finding.details:
        for index, line in enumerate(text.split("\n") if label != "fix" else ()):
            lines += _row("" if index else label, line, wrap=label == "meaning")
    if lines[-1]:
        lines.append("")
    lines += _row("fix", fix_for(finding), wrap=True)
    acceptance = acceptance_for(finding)
    if finding.owner.type == "fixture" and acceptance.startswith("@"):
        acceptance += "  # on a test that uses the fixture"
    lines += _row("or accept", acceptance)
    return "\n".join(lines)


def messages(findings: list[Finding], settings: Settings) -> str:
    return "\n\n".join(message(finding, settings) for finding in findings)
