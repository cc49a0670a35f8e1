"""Reading stored JSON reports, of any release and from any system, for a merge."""

import glob
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Count, Coverage, Exit, Fault, Finding, Frame, Run, in_bytes
from pytest_torchguard.policy.rules import BadInput, quoted
from pytest_torchguard.policy.settings import LARGEST_NUMBER
from pytest_torchguard.report.json_report import FORMAT
from pytest_torchguard.report.plain_data import reader

#: Enough for several million tests.
_MOST_BYTES = 1 << 30


def expanded(patterns: Iterable[str]) -> Iterator[Path]:
    """Windows' shells leave patterns to the program, and so does any shell for one in quotes."""
    for pattern in patterns:
        matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise BadInput(f"{pattern}: no such report.")
        yield from map(Path, matches)


def read_reports(paths: Iterable[Path]) -> dict[str, Run]:
    """By name. One that is given twice, or under two names, counts once."""
    runs, seen = {}, set()
    for path in sorted(set(paths), key=lambda path: (len(str(path)), path)):
        name, data = path.as_posix(), _read(path)
        if (digest := hashlib.sha256(data).digest()) not in seen:
            seen.add(digest)
            runs[name] = parse(data, name)
    return runs


def _read(path: Path) -> bytes:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Give its reports, as in '{(path / '**/*.json').as_posix()}'.")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadInput(f"{path}: a report can't be larger than {in_bytes(_MOST_BYTES)}. Is this the right file?")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: can't read the report: {error.strerror}") from None


def parse(data: bytes, name: str) -> Run:
    """`name` is for the error."""
    try:
        report = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name} is damaged, or is not JSON: {error}") from None
    if not (isinstance(report, dict) and type(report.get("format")) is int and "findings" in report):
        raise BadInput(f"{name} is not a report from --torchguard-json.")
    if report["format"] != FORMAT:
        raise BadInput(f"{name} has format {quoted(report['format'])}, which needs a newer pytest-torchguard.")
    try:
        return _run(report)
    except KeyError as error:
        raise BadInput(f"{name} is damaged: it lacks the field {error}.") from None
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is damaged: {error}.") from None


def _run(report: dict[str, Any]) -> Run:
    """The first releases wrote only the fields that are required here."""
    internal, switched_off = reader(dict)(report.get("internal", {})), reader(dict[str, str])(report["switched_off"])
    # Under `exit`, it also says why an exit was not seen.
    faults = reader(list[str])(internal.get("faults", [check for check in switched_off if check != "exit"]))
    coverage = reader(Coverage | None)(internal.get("coverage"))
    findings = reader(list[dict])  # type: ignore[type-arg]
    run = Run(
        repeats=[_finding(each) for each in findings(internal.get("repeats", []))],
        guarded=reader(int)(report["guarded"]),
        faults={check: Fault(switched_off[check]) for check in faults},
        coverage=coverage and _portable_coverage(coverage),
        exit=reader(Exit)(report["exit"]),
        complete=reader(bool)(report["complete"]),
        unchecked=reader(set[str])(report.get("not_checked", [switched_off["exit"]] if "exit" in switched_off else [])),
        began=reader(float)(internal.get("began", 0)),
        versions=reader(dict[str, str])(report["versions"]),
    )
    if system := reader(str)(report.get("system", "")):
        run.versions["system"] = system
    for each in *findings(report["findings"]), *findings(report.get("notes", [])):
        run.add(_finding(each))
    return run


def _finding(fields: dict[str, Any]) -> Finding:
    details = [list(row) for row in reader(dict)(fields["details"]).items()]
    internal = {"sources": ["", ""]} | reader(dict)(fields.get("internal", {}))
    finding: Finding = reader(Finding)(fields | internal | {"details": details, "victim": fields.get("victim") or ""})
    if finding.kind not in KINDS:
        raise ValueError(f"{quoted(finding.kind)} is not a kind. A newer pytest-torchguard may know it")
    if not (finding.owner.name and all(map(_is_sound, finding.counts))):
        raise ValueError("a finding has no owner, or a count that no run writes")
    if "counts" not in internal:
        # Each leak has at least one resource, so this is never too low. What its run accepted can't be judged again.
        counts = (Count(max(len(finding.names), 1), finding.severity == "warn"),)
        accepted = finding.severity == "accepted"
        finding = replace(
            finding, counts=counts, check=(hash(finding.owner),), accepted_by="rule" if accepted else None
        )
    return _portable_finding(finding)


def _is_sound(count: Count) -> bool:
    return 0 <= count.number <= LARGEST_NUMBER and (count.slot is None or count.slot.name in count.slot.starts)


def _slashed(name: str) -> str:
    """A path or a node id, in case it is as Windows writes it. A parameter id keeps its backslashes."""
    file, separator, rest = name.partition("::")
    return file.replace("\\", "/") + separator + rest


def _portable_finding(finding: Finding) -> Finding:
    def slashed(frame: Frame) -> Frame:
        return frame._replace(file=_slashed(frame.file))

    slots = [slot and slot._replace(frame=slashed(slot.frame)) for slot in (count.slot for count in finding.counts)]
    return replace(
        finding,
        owner=finding.owner._replace(name=_slashed(finding.owner.name)),
        origin=finding.origin and slashed(finding.origin),
        filled_at=finding.filled_at and slashed(finding.filled_at),
        stack=tuple(map(slashed, finding.stack)),
        counts=tuple(count._replace(slot=slot) for count, slot in zip(finding.counts, slots, strict=True)),
    )


def _portable_coverage(coverage: Coverage) -> Coverage:
    return replace(
        coverage,
        # Every shard lists every test. One copy of each name is enough.
        tests={sys.intern(_slashed(test)): result for test, result in coverage.tests.items()},
        collected=set(map(_slashed, coverage.collected)),
        left_out={_slashed(name): result for name, result in coverage.left_out.items()},
        short_of_a_leg=set(map(_slashed, coverage.short_of_a_leg)),
        fixtures=set(map(_slashed, coverage.fixtures)),
        deleted={_slashed(name): is_gone for name, is_gone in coverage.deleted.items()},
    )
