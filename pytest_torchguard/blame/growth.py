"""Proving a leak by repetition: a total that rises with every call."""

import collections
from collections.abc import Callable
from dataclasses import replace

from pytest_torchguard.blame.device_memory import join_by_tensor
from pytest_torchguard.blame.findings import Reported, to_findings
from pytest_torchguard.blame.groups import group_parts
from pytest_torchguard.blame.monitor import Monitor
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.proof import look_for_holders
from pytest_torchguard.blame.sizes import add_up
from pytest_torchguard.blame.waiting import wait_and_collect
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Finding, in_bytes
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked

__tracebackhide__ = True

_Totals = collections.Counter[str]


def check_growth(
    monitor: Monitor, function: Callable[[], object], warmup: int, repeats: int, options: CheckOptions
) -> list[Finding]:
    """Findings for each kind whose live total rises on every one of the `repeats` calls after the warm-up."""
    with monitor.inner_scope() as scope:
        growth = _Growth(monitor, scope, options)
        for _ in range(warmup):
            function()
        growth.measure()
        from_warmup = set(scope.tracked)
        for _ in range(repeats):
            function()
            growth.measure()
        return growth.findings(from_warmup)


class _Growth:
    def __init__(self, monitor: Monitor, scope: OwnerScope, options: CheckOptions) -> None:
        self._monitor = monitor
        self._context = monitor.context
        self._scope = scope
        self._options = options
        self._totals: list[_Totals] = []
        #: The kinds whose totals have risen on every call so far.
        self._growing = set(KINDS)
        self._measured: set[Tracked] = set()
        #: What a search has found so far. At first, that is what was there before the first call.
        self._found: set[Tracked] = set()
        with monitor.checking(scope, options):
            self._found.update(monitor.search(self._growing))

    def _search(self) -> None:
        """Add what has appeared that no poll can see, such as host tensors."""
        for item in self._monitor.search(self._growing):
            if item not in self._found:
                self._found.add(item)
                self._monitor.assign(item, self._scope)

    def measure(self) -> None:
        """Record the live total of each kind, after what is new has had its chance to go away."""
        context, scope, totals = self._context, self._scope, _Totals()
        self._monitor.poll()
        with self._monitor.checking(scope, self._options):
            self._search()
            new = [item for item in scope.tracked if item not in self._measured and item.holdable]
            wait_and_collect(group_parts(new, context), scope, self._options, context)
            for item in context.alive(scope.tracked):
                if item.holdable and item.kind not in context.options.kinds_off:
                    totals[item.kind] += item.weight()
        self._measured = set(scope.tracked)
        if self._totals:
            self._growing = {kind for kind in self._growing if totals[kind] > self._totals[-1][kind]}
        self._totals.append(totals)

    def findings(self, from_warmup: set[Tracked]) -> list[Finding]:
        context, scope, growing = self._context, self._scope, self._growing
        if not growing:
            return []
        with self._monitor.checking(scope, self._options):
            self._search()
            grown = [item for item in scope.tracked if item not in from_warmup]
            groups = [
                group for group in group_parts(grown, context, everything=True) if group.main_part.kind in growing
            ]
            leaks = [leak for group in add_up(groups, context, any_size=True) if (leak := group.describe(context))]
            look_for_holders(leaks, context)
            reported = to_findings(join_by_tensor(leaks), scope, self._options, context)
            reported = [self._with_totals(each) for each in reported]
            return self._monitor.mark_reported(scope, self._with_warmup(reported, from_warmup))
        return []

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
        for group in group_parts(early, self._context, everything=True):
            if same := by_line.get((group.main_part.kind, origin(group.main_part.creation.stack))):
                same.groups.append(group)
        return reported
