"""A finding's final severity. The rules have been applied by the check; the baseline and the flags are applied here."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_torchguard.model import FAILS_BY, ONLY_WARNS, Finding
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.policy.settings import Settings

if TYPE_CHECKING:
    from pytest_torchguard.policy.baseline import Baseline


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.baseline: Baseline | None = None
        if path := settings.baseline:
            from pytest_torchguard.policy.baseline import Baseline, read_baseline

            if not (path.exists() or settings.update_baseline):
                raise BadInput(f"{path}: no such baseline. Create it with --torchguard-update-baseline.")
            self.baseline = read_baseline(path) if path.exists() else Baseline()

    def accepts(self, finding: Finding) -> bool:
        """Whether a rule or the baseline does."""
        in_baseline = self.baseline and finding.severity != "note" and self.baseline.accepts(finding)
        return finding.severity == "accepted" or bool(in_baseline)

    def conclude(self, finding: Finding, *, failed_anyway: bool = False) -> Finding:
        """`failed_anyway` is whether the owner has failed for another reason."""
        settings = self.settings
        if finding.severity in ("accepted", "note"):
            return finding
        if self.accepts(finding):
            return replace(finding, severity="accepted", accepted_by="baseline", reason="in the baseline")
        if settings.update_baseline:
            return replace(finding, severity="accepted", accepted_by="update", reason="added to the baseline")
        if failed_anyway:
            details = dict(finding.details) | {ONLY_WARNS: "it has failed for another reason"}
            return replace(finding, severity="warn", failed_anyway=True, details=tuple(details.items()))
        if settings.strict and finding.severity == "warn":
            return replace(finding, severity="fail", details=(*finding.details, (FAILS_BY, "--torchguard-strict")))
        return finding

    def fails(self, finding: Finding) -> bool:
        return finding.severity == "fail" and not self.settings.report_only
