"""A finding's severity, from rules, the baseline and the flags."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_torchguard.model import Finding
from pytest_torchguard.policy.errors import BadInput
from pytest_torchguard.policy.rules import Rule
from pytest_torchguard.policy.settings import Settings

if TYPE_CHECKING:
    from pytest_torchguard.policy.baseline import Baseline

RECORDED = "added to the baseline"
FAILED_ANYWAY = ("only warns", "it has failed for another reason")


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.baseline: Baseline | None = None
        if path := settings.baseline:
            from pytest_torchguard.policy import baseline

            if not (path.exists() or settings.update_baseline):
                raise BadInput(f"{path}: no such baseline. Create it with --torchguard-update-baseline.")
            self.baseline = baseline.read_baseline(path) if path.exists() else baseline.Baseline()

    @property
    def accepts_some(self) -> bool:
        return bool(self.settings.allow or self.baseline)

    def decide(self, finding: Finding, allow: Iterable[Rule] = ()) -> Finding:
        root = self.settings.root.as_posix()
        for rule in (*allow, *self.settings.allow):
            if rule.matches(finding, root):
                return replace(finding, severity="accepted", reason=rule.reason or f"allowed by {rule}")
        if self.baseline and self.baseline.matching(finding):
            return replace(finding, severity="accepted", reason="in the baseline")
        if any(rule.matches(finding, root) for rule in self.settings.warn):
            return replace(finding, severity="warn")
        return finding

    def conclude(self, finding: Finding, *, failed_anyway: bool = False) -> Finding:
        """The last word, once it is known how the test itself ended."""
        settings = self.settings
        if finding.severity == "accepted":
            return finding
        if settings.update_baseline:
            return replace(finding, severity="accepted", reason=RECORDED)
        if failed_anyway:
            details = tuple(detail for detail in finding.details if detail[0] != FAILED_ANYWAY[0])
            return replace(finding, severity="warn", details=(*details, FAILED_ANYWAY))
        return replace(finding, severity="fail") if settings.strict else finding

    def fails(self, finding: Finding) -> bool:
        return finding.severity == "fail" and not self.settings.report_only
