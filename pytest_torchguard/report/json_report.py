"""Writing the JSON report. `stored.py` reads it again for a merge."""

import json

from pytest_torchguard.masking import masked
from pytest_torchguard.model import Fault, Finding, Run, masked_id
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.message import source_lines
from pytest_torchguard.report.plain_data import plain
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
