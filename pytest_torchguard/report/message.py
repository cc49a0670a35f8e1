"""The text of one finding."""

import json
import linecache
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import OF_BASELINE, Finding, Frame, Keeper, first_few, grouped, printable
from pytest_torchguard.policy.rules import narrowest_rule
from pytest_torchguard.policy.settings import Settings

_INDENT = " " * 14
_WIDTH = 100
_NAMES_SHOWN = 8
_ALWAYS_SHOWN = (OF_BASELINE, "not undone")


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


def source_lines(finding: Finding, root: Path) -> tuple[str, ...]:
    """Those of its origin, and of the line that called that."""
    places = finding.origin, finding.called_from
    return finding.sources or tuple(_source(place, root) if place and not finding.secret else "" for place in places)


def by_object(findings: list[Finding]) -> list[list[Finding]]:
    """What one object keeps is one message. A check gives the findings about processes first, so they lead."""
    groups = grouped(findings, lambda each: (each.owner, each.severity, each.keeper) if each.keeper else id(each))
    return list(groups.values())


def _acceptance(findings: Sequence[Finding]) -> str:
    """What to write in order to accept these findings of one owner."""
    rules = list(dict.fromkeys(str(narrowest_rule(finding)) for finding in findings))
    mark = f'@torchguard(allow={json.dumps(rules if rules[1:] else rules[0], ensure_ascii=False)}, reason="...")'
    if findings[0].owner.type == "test":
        return mark
    if findings[0].owner.type == "fixture" and findings[0].kind != "exit":
        return f"{mark}  # on a test that uses the fixture"
    return f"torchguard_allow = {rules[0]}"


def _also_kept(keeper: Keeper, others: Sequence[Finding]) -> Iterator[tuple[str, str]]:
    """The rows for the other findings about the same object."""
    lines = [f"{each.summary}{f', {_action(each)} at {each.origin}' if each.origin else ''}" for each in others]
    yield "object", f"{keeper.path}, a {keeper.class_name}"
    yield "also keeps", "\n".join(lines)


def _action(finding: Finding) -> str:
    return finding.action or KINDS[finding.kind].action


def _details(findings: Sequence[Finding]) -> Iterator[tuple[str, str]]:
    """Those of the first, and the lines of the others that are about the verdict or the clean-up."""
    rows = dict(findings[0].details)
    for label, text in (row for finding in findings[1:] for row in finding.details if row[0] in _ALWAYS_SHOWN):
        rows[label] = "\n".join(dict.fromkeys(filter(None, [*rows.get(label, "").split("\n"), *text.split("\n")])))
    yield from rows.items() if findings[1:] else findings[0].details


def message(finding: Finding, settings: Settings, others: Sequence[Finding] = ()) -> str:
    """`others` are the findings about what the same object keeps."""
    lines = [headline(finding), ""]
    if finding.owner.type in ("fixture", "collection"):
        lines += _row(finding.owner.type, finding.owner.name)
    places = (f"{_action(finding)} at", finding.origin), ("called from", finding.called_from)
    for (label, place), source in zip(places, source_lines(finding, settings.root), strict=True):
        if place:
            lines += _row(label, str(place))
        if source:
            lines.append(f"{_INDENT}    {printable(source)}")
    if not settings.verbose and (frame := finding.library_frame):
        lines += _row("through", str(frame))
    if settings.verbose:
        for index, frame in enumerate(finding.stack):
            lines += _row("" if index else "stack", str(frame))
    if finding.processes:
        lines += _row("in", first_few([*map(str, finding.processes)], _NAMES_SHOWN, ", "), wrap=True)
    if finding.runs:
        runs = first_few(finding.runs, len(finding.runs) if settings.verbose else _NAMES_SHOWN, ", ")
        lines += _row("found in", runs, wrap=True)
    if finding.holder:
        lines += _row("kept by", finding.holder)
    keeper = finding.keeper if others else None
    for label, text in *_details([finding, *others]), *(_also_kept(keeper, others) if keeper else ()):
        for index, line in enumerate(text.split("\n")):
            lines += _row("" if index else label, line, wrap=label == "meaning")
    if lines[-1]:
        lines.append("")
    whole = (
        f"Close the {keeper.class_name}, and let go of it. If that is not enough, fix its clean-up: " if keeper else ""
    )
    lines += _row("fix", whole + " ".join(dict.fromkeys(each.fix for each in (finding, *others))), wrap=True)
    if finding.victim:  # it explains another test's result, and is no verdict on its owner
        return "\n".join(lines)
    lines += _row("or accept", _acceptance([finding, *others]))
    if finding.severity == "note":
        lines += _row("or enforce", f"torchguard_fail = {narrowest_rule(finding)}")
    return "\n".join(lines)


def title(name: str) -> str:
    return f" {printable(name)} ".center(80, "_")


def titled_messages(findings: list[Finding], settings: Settings) -> Iterator[str]:
    """Each under its owner's name, as pytest shows a failure."""
    for first, *others in by_object(findings):
        yield from ("", title(first.owner.name), message(first, settings, others), "")


def messages(findings: list[Finding], settings: Settings) -> str:
    return "\n\n".join(message(first, settings, others) for first, *others in by_object(findings))
