"""The text of one finding."""

import json
import linecache
import textwrap
from collections.abc import Iterator
from pathlib import Path

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import Finding, Frame, printable
from pytest_torchguard.policy.rules import narrowest_rule
from pytest_torchguard.policy.settings import Settings

_INDENT = " " * 14
_WIDTH = 100


def headline(finding: Finding) -> str:
    tag = {"fail": "", "warn": " warning", "note": " note", "accepted": " accepted"}[finding.severity]
    return printable(f"torchguard[{finding.kind}]{tag}: {finding.summary}")


def _row(label: str, text: str, *, wrap: bool = False) -> list[str]:
    lines = textwrap.wrap(text, _WIDTH - len(_INDENT), break_long_words=False) if wrap else [text]
    return [f"  {label if index == 0 else '':<11} {printable(line)}" for index, line in enumerate(lines)]


def _source(frame: Frame, root: Path) -> str:
    try:
        return masked(linecache.getline(str(root / frame.file), frame.line).strip())[:_WIDTH]
    except Exception:  # the file system may be a fake, or have no descriptor to spare
        return ""


def _acceptance(finding: Finding) -> str:
    """What to write in order to accept the finding."""
    rule = str(narrowest_rule(finding))
    mark = f'@torchguard(allow={json.dumps(rule, ensure_ascii=False)}, reason="...")'
    if finding.owner.type == "test":
        return mark
    if finding.owner.type == "fixture" and finding.kind != "exit":
        return f"{mark}  # on a test that uses the fixture"
    return f"torchguard_allow = {rule}"


def message(finding: Finding, settings: Settings) -> str:
    lines = [headline(finding), ""]
    if finding.owner.type in ("fixture", "collection"):
        lines += _row(finding.owner.type, finding.owner.name)
    action = finding.action or KINDS[finding.kind].action
    for label, place in (f"{action} at", finding.origin), ("called from", finding.called_from):
        if place:
            lines += _row(label, str(place))
            if not finding.secret and (source := _source(place, settings.root)):
                lines.append(f"{_INDENT}    {printable(source)}")
    if not settings.verbose and (frame := finding.library_frame):
        lines += _row("through", str(frame))
    if settings.verbose:
        for index, frame in enumerate(finding.stack):
            lines += _row("" if index else "stack", str(frame))
    if finding.processes:
        lines += _row("in", ", ".join(map(str, finding.processes)), wrap=True)
    if finding.holder:
        lines += _row("kept by", finding.holder)
    for label, text in finding.details:
        for index, line in enumerate(text.split("\n")):
            lines += _row("" if index else label, line, wrap=label == "meaning")
    if lines[-1]:
        lines.append("")
    lines += _row("fix", finding.fix, wrap=True)
    lines += _row("or accept", _acceptance(finding))
    if finding.severity == "note":
        lines += _row("or enforce", f"torchguard_fail = {narrowest_rule(finding)}")
    return "\n".join(lines)


def titled_messages(findings: list[Finding], settings: Settings) -> Iterator[str]:
    """Each under its owner's name, as pytest shows a failure."""
    for finding in findings:
        yield from ("", f" {printable(finding.owner.name)} ".center(80, "_"), message(finding, settings), "")


def messages(findings: list[Finding], settings: Settings) -> str:
    return "\n\n".join(message(finding, settings) for finding in findings)
