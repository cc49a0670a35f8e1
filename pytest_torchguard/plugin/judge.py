"""Judging one owner, under the run's policy.

What only suspicion needs is imported on the first suspicion, so that a clean run starts quickly.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import warnings
from collections.abc import Collection, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.model import Finding
from pytest_torchguard.plugin.timeouts import Timeouts
from pytest_torchguard.plugin.tracebacks import Tracebacks
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.trackers.births import Tenure

if TYPE_CHECKING:
    from pytest_torchguard.blame.settling import Terms

_BLAME, _EXPLANATIONS = "blame", "explanations"


def code_of(function: Any) -> CodeType | None:
    with contextlib.suppress(ValueError):
        code = getattr(inspect.unwrap(function), "__code__", None)
        return code if isinstance(code, CodeType) else None
    return None


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """No collection but our own, and no ResourceWarning from what we let go of."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            yield
    finally:
        if was_enabled:
            gc.enable()


class Judge:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self.ledger = ledger
        self.policy = policy
        self.timeouts = Timeouts()
        self.tracebacks = Tracebacks()
        self._scene = ledger.scene

    def is_suspicious(self, tenure: Tenure) -> bool:
        self.ledger.poll()
        alive = bool(tenure.suspects) and any(map(self.ledger.is_alive, tenure.suspects))
        return alive and _BLAME not in self._scene.faults

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        with self._scene.faults.contained(_BLAME), self.timeouts.paused(), _undisturbed():
            yield

    def terms(self, tenure: Tenure, guarding: MarkOptions) -> Terms:
        from pytest_torchguard.blame.settling import Leftovers, Terms

        grace = self.policy.settings.grace if guarding.grace is None else guarding.grace
        decide = functools.partial(self.policy.decide, allow=guarding.allow)
        return Terms(tenure.owner, grace, decide, Leftovers(), bool(guarding.allow) or self.policy.accepts_some)

    def findings(
        self,
        tenure: Tenure,
        guarding: MarkOptions,
        function: object,
        item: pytest.Item | None,
        live_fixtures: Collection[str],
        *,
        raised: bool,
    ) -> list[Finding]:
        """Judge a tenure that is still the running one, since letting go of things can cause events."""
        ledger, findings = self.ledger, []
        with self.settling():
            with self._scene.system.descriptor_to_spare():
                from pytest_torchguard.blame.settling import Settlement
                from pytest_torchguard.plugin.leftovers import PytestLeftovers

            terms = self.terms(tenure, guarding)
            terms.leftovers = PytestLeftovers(self.tracebacks, item, live_fixtures, raised=raised)
            terms.code = code_of(function)
            suspects = set(tenure.suspects)
            findings += Settlement(ledger, terms).findings(list(tenure.suspects))
            ledger.poll()
            if events := [each for each in tenure.suspects if each not in suspects and not each.held]:
                findings += Settlement(ledger, terms).findings(events)
        tenure.suspects = [suspect for suspect in tenure.suspects if suspect.birth.tenure is tenure]
        return findings

    def explanation(self, error: BaseException, stderr: str) -> list[str]:
        if _EXPLANATIONS not in self._scene.faults:
            with self._scene.faults.contained(_EXPLANATIONS):
                with self._scene.system.descriptor_to_spare(), _undisturbed():
                    from pytest_torchguard.blame.explain import explain

                return explain(error, stderr, self.ledger)
        return []
