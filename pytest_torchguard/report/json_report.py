"""The JSON report: writing it, and reading it again for a merge."""

import json
import sys
from dataclasses import replace
from typing import Any

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import Count, Coverage, Exit, Fault, Finding, Frame, Run, masked_id
from pytest_torchguard.policy.rules import BadInput, quoted
from pytest_torchguard.policy.settings import LARGEST_NUMBER, Settings
from pytest_torchguard.report.message import source_lines
from pytest_torchguard.report.plain_data import plain, reader
from pytest_torchguard.report.summary import not_checked
from pytest_torchguard.report.versions import versions_of

FORMAT = 1
_PUBLIC = (
    *("kind", "severity", "owner", "origin", "summary", "subject", "stack", "resources", "holder", "filled_at"),
    *("details", "reason", "fix", "processes", "victim", "replay", "changed", "runs"),
)
#: What a merge needs in order to judge a finding again, and to word it.
_INTERNAL = (
    *("counts", "check", "accepted_by", "ruled_severity", "failed_anyway", "why_no_entry"),
    *("action", "called_from", "sources", "name_glob", "size", "keeper", "holding_package"),
)


def _plain_finding(finding: Finding, check: int, settings: Settings) -> dict[str, object]:
    fields = plain(finding) | {
        "owner": plain(finding.owner._replace(name=masked_id(finding.owner.name))),
        "details": dict(finding.details),
        "victim": masked_id(finding.victim) or None,
        "check": [check],
        "sources": source_lines(finding, settings.root),
    }
    return {name: fields[name] for name in _PUBLIC} | {"internal": {name: fields[name] for name in _INTERNAL}}


def _overview(run: Run) -> dict[str, object]:
    versions = dict(versions_of(run))
    system = versions.pop("system", "")
    return {"complete": run.complete, "guarded": run.guarded, "exit": run.exit, "system": system, "versions": versions}


def render(run: Run, settings: Settings) -> str:
    checks: dict[object, int] = {}  # numbered anew, so that equal runs have equal reports

    def listed(findings: list[Finding]) -> list[dict[str, object]]:
        return [_plain_finding(each, checks.setdefault(each.check, len(checks)), settings) for each in findings]

    switched_off = ({"exit": Fault(run.unseen_exit)} if run.unseen_exit else {}) | run.faults
    report = {
        "format": FORMAT,
        **_overview(run),
        "report_only": settings.report_only,
        "findings": listed(run.findings),
        "notes": listed(run.notes),
        "stale": run.baseline.stale,
        "unconfirmed": run.baseline.unconfirmed,
        "switched_off": {check: masked(fault.message) for check, fault in switched_off.items()},
        "not_checked": [masked(remark) for remark in not_checked(run, settings)],
        "runs": [{"name": name, **_overview(part)} for name, part in run.parts.items()],
        "internal": {
            "began": run.began,
            "faults": list(run.faults),
            "repeats": listed(run.repeats),
            "coverage": plain(run.coverage),
        },
    }
    return json.dumps(report, indent=1) + "\n"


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
