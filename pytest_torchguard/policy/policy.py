"""A finding's severity, from rules, the baseline and the flags."""

from collections.abc import Iterable
from dataclasses import replace

from pytest_torchguard.model import ONLY_A_NOTE, ONLY_WARNS, Finding, Severity
from pytest_torchguard.policy.baseline import Baseline, read_baseline
from pytest_torchguard.policy.rules import BadInput, Rule
from pytest_torchguard.policy.settings import Settings

_FAILS_BY = "fails by"


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.baseline: Baseline | None = None
        if path := settings.baseline:
            if not (path.exists() or settings.update_baseline):
                raise BadInput(f"{path}: no such baseline. Create it with --torchguard-update-baseline.")
            self.baseline = read_baseline(path) if path.exists() else Baseline()

    def decide(self, finding: Finding, allow: Iterable[Rule] = ()) -> Finding:
        """Apply the rules and the baseline. `allow` has the rules from the test's marks."""

        def first_match(rules: Iterable[Rule]) -> Rule | None:
            return next((rule for rule in rules if rule.matches(finding, self.settings.root.as_posix())), None)

        if rule := first_match((*allow, *self.settings.allow)):
            severity: Severity = "note" if finding.severity == "note" else "accepted"
            return replace(finding, severity=severity, accepted_by="rule", reason=rule.reason or f"allowed by {rule}")
        if rule := first_match(self.settings.fail):
            finding = _raised_by(rule, finding)
        elif finding.severity == "fail" and first_match(self.settings.warn):
            finding = replace(finding, severity="warn")
        if finding.severity != "note" and self.baseline and self.baseline.accepts(finding):
            return replace(finding, severity="accepted", accepted_by="baseline", reason="in the baseline")
        return finding

    def conclude(self, finding: Finding, *, failed_anyway: bool = False) -> Finding:
        """The final severity, once it is known whether the test itself has failed."""
        settings = self.settings
        if finding.severity in ("accepted", "note"):
            return finding
        if settings.update_baseline:
            return replace(finding, severity="accepted", accepted_by="update", reason="added to the baseline")
        if failed_anyway:
            details = dict(finding.details) | {ONLY_WARNS: "it has failed for another reason"}
            return replace(finding, severity="warn", failed_anyway=True, details=tuple(details.items()))
        if settings.strict and finding.severity == "warn":
            return replace(finding, severity="fail", details=(*finding.details, (_FAILS_BY, "--torchguard-strict")))
        return finding

    def fails(self, finding: Finding) -> bool:
        return finding.severity == "fail" and not self.settings.report_only


def _raised_by(rule: Rule, finding: Finding) -> Finding:
    if finding.severity == "fail":
        return finding
    details = {label: text for label, text in finding.details if label not in (ONLY_WARNS, ONLY_A_NOTE)}
    return replace(finding, severity="fail", details=(*details.items(), (_FAILS_BY, f"torchguard_fail = {rule}")))
