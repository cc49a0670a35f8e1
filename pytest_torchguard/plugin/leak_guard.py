"""The object behind the `leak_guard` fixture."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import pytest

from pytest_torchguard.blame.settling import Settlement, Terms
from pytest_torchguard.model import Finding, in_bytes
from pytest_torchguard.plugin.guard import Case, Guard
from pytest_torchguard.policy.settings import MarkOptions
from pytest_torchguard.report.message import messages
from pytest_torchguard.trackers.base import Suspect
from pytest_torchguard.trackers.births import Tenure

__tracebackhide__ = True


class LeakGuard:
    """Leak checks inside a test. Where the test is not guarded, they check nothing."""

    def __init__(self, guard: Guard | None) -> None:
        case = guard.case if guard else None
        self._checks = _Checks(guard, case) if guard and case and case.guarding else None

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Fail the test unless all that this block makes is gone at its end."""
        with self._checks.block() if self._checks else contextlib.nullcontext():
            yield

    def assert_steady(self, function: Callable[[], object], warmup: int = 3, repeats: int = 5) -> None:
        """Call it `warmup` times, then fail if any kind's live total rises on each of `repeats` more calls."""
        for name, value, least in ("warmup", warmup, 0), ("repeats", repeats, 1):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
        if self._checks:
            self._checks.assert_steady(function, warmup, repeats)
        else:
            for _ in range(warmup + repeats):
                function()

    def findings(self) -> list[Finding]:
        """What would be reported if the test ended now, leaving out what is accepted."""
        return self._checks.findings() if self._checks else []


class _Checks:
    def __init__(self, guard: Guard, case: Case) -> None:
        self._judge = guard.judge
        self._ledger = guard.ledger
        self._case = case

    def _terms(self) -> Terms:
        return self._judge.terms(self._case.tenure, self._case.guarding or MarkOptions())

    @contextlib.contextmanager
    def _part_of_the_test(self) -> Iterator[Tenure]:
        """What is still in the tenure afterwards passes to the test."""
        outer, tenure = self._ledger.scene.current, Tenure(self._case.tenure.owner)
        tenure.guarded, tenure.cpu_only = True, outer.cpu_only
        try:
            with self._ledger.running(tenure):
                yield tenure
        finally:
            for suspect in tenure.suspects:
                self._ledger.charge(suspect, outer)
            tenure.suspects = []
            self._ledger.close(tenure)

    def _report(self, tenure: Tenure, settlement: Settlement, findings: list[Finding]) -> None:
        policy, settled = self._judge.policy, set(settlement.settled)
        tenure.suspects = [suspect for suspect in tenure.suspects if suspect not in settled]
        findings = [policy.conclude(finding) for finding in findings]
        failing = [finding for finding in findings if policy.fails(finding)]
        self._case.findings += [finding for finding in findings if finding not in failing]
        self._case.raised_findings += failing
        if failing:
            pytest.fail(messages(failing, policy.settings), pytrace=False)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        with self._part_of_the_test() as tenure:
            yield
            settlement, findings = Settlement(self._ledger, self._terms()), []
            if self._judge.is_suspicious(tenure):
                with self._judge.settling():
                    findings = settlement.findings(tenure.suspects)
            self._report(tenure, settlement, findings)

    def assert_steady(self, function: Callable[[], object], warmup: int, repeats: int) -> None:
        with self._part_of_the_test() as tenure:
            for _ in range(warmup):
                function()
            totals = [self._totals(tenure, set())]
            warm = set(tenure.suspects)
            for _ in range(repeats):
                before = set(tenure.suspects)
                function()
                totals.append(self._totals(tenure, before))
            settlement, findings = Settlement(self._ledger, self._terms()), []
            for kind in totals[-1]:
                if all(later[kind] > earlier[kind] for earlier, later in itertools.pairwise(totals)):
                    growth = [s for s in self._ledger.alive(tenure.suspects) if s.kind == kind and s not in warm]
                    levels = ", ".join(in_bytes(t[kind]) if kind == "cuda" else str(t[kind]) for t in totals)
                    note = ("grows", f"on each of {repeats} calls after the warm-up: {levels}")
                    with self._judge.settling():
                        findings += [replace(f, details=(note, *f.details)) for f in settlement.report(growth)]
            self._report(tenure, settlement, findings)

    def _totals(self, tenure: Tenure, settled: set[Suspect]) -> collections.Counter[str]:
        self._ledger.poll()
        totals: collections.Counter[str] = collections.Counter()
        with self._judge.settling():
            new = [suspect for suspect in tenure.suspects if suspect not in settled and suspect.held]
            Settlement(self._ledger, self._terms()).wait_out(new)
            for suspect in self._ledger.alive(tenure.suspects):
                if suspect.held and suspect.kind not in self._ledger.scene.off:
                    totals[suspect.kind] += suspect.weight()
        return totals

    def findings(self) -> list[Finding]:
        self._ledger.poll()
        owner, findings = self._case.tenure.owner, []
        # Function fixtures would be torn down first.
        made = [s for s in self._ledger.known() if s.birth.tenure.open and s.birth.tenure.owner == owner]
        with self._judge.settling():
            settlement = Settlement(self._ledger, replace(self._terms(), final=False))
            findings = settlement.findings([s for s in made if s not in self._case.from_setup])
        return [finding for finding in findings if finding.severity != "accepted"]
