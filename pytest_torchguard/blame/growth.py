"""Proving a leak by repetition: a total that rises with every call."""

import collections
from collections.abc import Callable
from dataclasses import replace

from pytest_torchguard.blame.check import checking, mark_reported
from pytest_torchguard.blame.findings import Reported, to_findings
from pytest_torchguard.blame.groups import all_groups, group_parts, weights
from pytest_torchguard.blame.leaks import add_up, describe
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.proof import find_their_holders
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.blame.settling import Settling
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import in_bytes
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked

__tracebackhide__ = True

_Totals = collections.Counter[str]


def check_growth(
    scopes: Scopes, function: Callable[[], object], warmup: int, repeats: int, options: CheckOptions
) -> list[Reported]:
    """A finding for each kind whose live total rises on every one of the `repeats` calls after the warm-up."""
    with scopes.inner() as scope:
        growth = _Growth(scopes, scope, options)
        checking(scopes, scope, growth.search)  # what is there before the first call is nobody's
        for _ in range(warmup):
            function()
        checking(scopes, scope, growth.measure)
        from_warmup = set(scope.tracked)
        for _ in range(repeats):
            function()
            checking(scopes, scope, growth.measure)
        return mark_reported(scopes, scope, checking(scopes, scope, lambda: growth.findings(from_warmup)) or [])


class _Growth:
    def __init__(self, scopes: Scopes, scope: OwnerScope, options: CheckOptions) -> None:
        self._scopes = scopes
        self._context = scopes.context
        self._scope = scope
        self._options = options
        self._totals: list[_Totals] = []
        #: The kinds whose totals have risen on every call so far.
        self._growing = set(KINDS)
        self._measured: set[Tracked] = set()
        self._found: set[Tracked] = set()

    def search(self) -> list[Tracked]:
        """What has appeared that no poll can see, such as host tensors."""
        found: list[Tracked] = []
        for kind, tracker in self._scopes.trackers.items():
            if kind in self._growing:
                found += self._context.faults.attempt(kind, (), tracker.search)
        new = [item for item in found if item not in self._found]
        self._found.update(new)
        return new

    def measure(self) -> None:
        """Record the live total of each kind, after what is new has had its chance to go away."""
        context, scope, options, totals = self._context, self._scope, self._options, _Totals()
        self._scopes.poll()
        self._scopes.move(self.search(), scope, scope)
        new = group_parts((item for item in scope.tracked if item not in self._measured and item.holdable), context)
        Settling(scope, options, context).settle(describe(new, options.rules, context))
        alive = context.alive(item for item in scope.tracked if item.holdable)
        for item, weight in zip(alive, weights(alive, context), strict=True):
            totals[item.kind] += 0 if item.kind in context.options.kinds_off else weight
        self._measured = set(scope.tracked)
        if self._totals:
            self._growing = {kind for kind in self._growing if totals[kind] > self._totals[-1][kind]}
        self._totals.append(totals)

    def findings(self, from_warmup: set[Tracked]) -> list[Reported]:
        context, scope = self._context, self._scope
        self._scopes.move(self.search(), scope, scope)
        grown = all_groups((item for item in scope.tracked if item not in from_warmup), context)
        leaks = describe(
            (group for group in grown if group.main_part.kind in self._growing), self._options.rules, context
        )
        leaks = find_their_holders(add_up(leaks, context, any_size=True), context)  # growth is proof enough without one
        return self._with_warmup([self._with_totals(each) for each in to_findings(leaks, scope, context)], from_warmup)

    def _with_totals(self, reported: Reported) -> Reported:
        kind = min(reported.parts, key=lambda part: part.part_type).kind
        show = in_bytes if KINDS[kind].counts_bytes else str
        totals = ", ".join(show(each[kind]) for each in self._totals)
        line = "grows", f"on each of {len(self._totals) - 1} calls after the warm-up: {totals}"
        return reported._replace(finding=replace(reported.finding, details=(line, *reported.finding.details)))

    def _with_warmup(self, reported: list[Reported], from_warmup: set[Tracked]) -> list[Reported]:
        """What the same line left during the warm-up is the same leak, and must not be named again."""
        origin = self._context.sources.origin
        by_line = {(part.kind, origin(part.creation.stack)): each for each in reported for part in each.parts}
        early = [item for item in self._scope.tracked if item in from_warmup]
        for group in all_groups(early, self._context):
            if same := by_line.get((group.main_part.kind, origin(group.main_part.creation.stack))):
                same.leaks.append(replace(same.leaks[0], group=group))
        return reported
