"""Judging one owner, under the run's policy."""

from __future__ import annotations

import functools
from types import CodeType

from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.blame.settling import Leftovers, Settlement, Terms
from pytest_torchguard.model import Finding
from pytest_torchguard.plugin.leftovers import Tracebacks
from pytest_torchguard.plugin.timeouts import Timeouts
from pytest_torchguard.policy.settings import Guarding
from pytest_torchguard.policy.verdict import Policy
from pytest_torchguard.trackers.scene import Tenure

BLAME = "blame"


class Judge:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self.ledger = ledger
        self.policy = policy
        self.timeouts = Timeouts()
        self.tracebacks = Tracebacks()

    def terms(self, tenure: Tenure, guarding: Guarding, leftovers: Leftovers, code: CodeType | None) -> Terms:
        grace = self.policy.settings.grace if guarding.grace is None else guarding.grace
        decide = functools.partial(self.policy.decide, allow=guarding.allow)
        return Terms(tenure.owner, grace, decide, leftovers, code)

    def is_suspicious(self, tenure: Tenure) -> bool:
        self.ledger.poll()
        return bool(tenure.suspects) and any(map(self.ledger.is_alive, tenure.suspects))

    def findings(self, tenure: Tenure, terms: Terms) -> list[Finding]:
        """Judge a tenure that is still the running one, since letting go of things can cause events."""
        ledger, findings = self.ledger, []
        if BLAME not in ledger.scene.faults:
            with ledger.scene.faults.contained(BLAME), self.timeouts.paused():
                suspects = set(tenure.suspects)
                findings += Settlement(ledger, terms).findings(list(tenure.suspects))
                ledger.poll()
                if events := [each for each in tenure.suspects if each not in suspects and not each.held]:
                    findings += Settlement(ledger, terms).findings(events)
        tenure.suspects = [suspect for suspect in tenure.suspects if suspect.birth.tenure is tenure]
        return findings
