"""A finding's severity, from rules, the baseline and the flags."""

from collections.abc import Iterable
from dataclasses import replace

from pytest_torchguard.model import ONLY_WARNS, Finding
from pytest_torchguard.policy.baseline import Baseline, read_baseline
from pytest_torchguard.policy.rules import BadInput, Rule
from pytest_torchguard.policy.settings import Settings


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.baseline: Baseline | None = None
        if path := settings.baseline:
            if not (path.exists() or settings.update_baseline):
                raise BadInput(f"{path}: no such baseline. Create it with --torchguard-update-baseline.")
            self.baseline = read_baseline(path) if path.exists() else Baseline()

    def decide(self, finding: Finding, allow: Iterable[Rule] = ()) -> Finding:
        root = self.settings.root.as_posix()
        for rule in (*allow, *self.settings.allow):
            if rule.matches(finding, root):
                return replace(
                    finding, severity="accepted", accepted_by="rule", reason=rule.reason or f"allowed by {rule}"
                )
        if self.baseline and self.baseline.matching(finding):
            return replace(finding, severity="accepted", accepted_by="baseline", reason="in the baseline")
        if any(rule.matches(finding, root) for rule in self.settings.warn):
            return replace(finding, severity="warn")
        return finding

    def conclude(self, finding: Finding, *, failed_anyway: bool = False) -> Finding:
        """The final severity, once it is known whether the test itself has failed."""
        settings = self.settings
        if finding.severity == "accepted":
            return finding
        if settings.update_baseline:
            return replace(finding, severity="accepted", accepted_by="update", reason="added to the baseline")
        if failed_anyway:
            details = dict(finding.details) | {ONLY_WARNS: "it has failed for another reason"}
            return replace(finding, severity="warn", failed_anyway=True, details=tuple(details.items()))
        return replace(finding, severity="fail") if settings.strict else finding

    def fails(self, finding: Finding) -> bool:
        return finding.severity == "fail" and not self.settings.report_only
