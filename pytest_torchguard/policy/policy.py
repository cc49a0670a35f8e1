"""A finding's final severity. The rules have been applied by the check; the baseline and the flags are applied here."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_torchguard.model import FAILS_BY, OF_BASELINE, ONLY_WARNS, Finding
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.unmocked import unmocked

if TYPE_CHECKING:
    from pytest_torchguard.policy.baseline import Baseline


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._checks = itertools.count()
        self.baseline: Baseline | None = None
        if path := settings.baseline:
            from pytest_torchguard.policy.baseline import Baseline, read_baseline

            if not (path.exists() or settings.update_baseline):
                raise BadInput(f"{path}: no such baseline. Create it with {settings.flag('update-baseline')}.")
            self.baseline = read_baseline(path) if path.exists() else Baseline()

    def _refused(self, findings: list[Finding]) -> dict[int, Finding]:
        """By their ids, those that are no notes, and that neither a rule nor the baseline accepts."""
        undecided = [finding for finding in findings if finding.severity in ("fail", "warn")]
        if not (self.baseline and undecided):
            return {id(finding): finding for finding in undecided}
        from pytest_torchguard.policy.acceptance import refused

        return refused(undecided, self.baseline)

    def unaccepted(self, findings: list[Finding]) -> list[Finding]:
        return list(self._refused(findings).values())

    def conclude(self, findings: list[Finding], *, failed_anyway: bool = False) -> list[Finding]:
        """For all findings of one check, since they add up. `failed_anyway` is whether the owner has failed already."""
        refused, check = self._refused(findings), (unmocked.getpid(), next(self._checks))
        return [self._concluded(each, refused.get(id(each)), failed_anyway, check) for each in findings]

    def _concluded(
        self, finding: Finding, refused: Finding | None, failed_anyway: bool, check: tuple[int, int]
    ) -> Finding:
        settings = self.settings
        if finding.severity in ("accepted", "note"):
            return replace(finding, check=check)
        # All fields in one go, because each copy of a finding reads the environment again for secrets.
        ruled = finding.ruled_severity or finding.severity
        judged = functools.partial(replace, check=check, ruled_severity=ruled, failed_anyway=failed_anyway)
        if refused is None:
            return judged(finding, severity="accepted", accepted_by="baseline", reason="in the baseline")
        if settings.update_baseline and finding.why_no_entry:
            return judged(finding).with_row(OF_BASELINE, finding.why_no_entry)
        if settings.update_baseline:
            return judged(finding, severity="accepted", accepted_by="update", reason="added to the baseline")
        if failed_anyway:
            return judged(refused, severity="warn").with_row(ONLY_WARNS, "it has failed for another reason")
        if settings.strict and finding.severity == "warn":
            return judged(refused, severity="fail").with_row(FAILS_BY, settings.flag("strict"))
        return judged(refused)

    def fails(self, finding: Finding) -> bool:
        return finding.severity == "fail" and not self.settings.report_only
