"""Proving a leak by repetition: a total that rises with every call."""

import collections
import itertools
from collections.abc import Callable
from dataclasses import replace

from pytest_torchguard.blame.device_memory import join_by_tensor
from pytest_torchguard.blame.findings import to_findings
from pytest_torchguard.blame.groups import group_parts
from pytest_torchguard.blame.monitor import Monitor
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.proof import look_for_holders
from pytest_torchguard.blame.waiting import wait_and_collect
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Finding, in_bytes
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked

__tracebackhide__ = True


def check_growth(
    monitor: Monitor, function: Callable[[], object], warmup: int, repeats: int, options: CheckOptions
) -> list[Finding]:
    """Findings for each kind whose live total rises on every one of the `repeats` calls after the warm-up."""
    context, findings = monitor.context, []
    with monitor.inner_scope() as scope:
        for _ in range(warmup):
            function()
        totals = [_totals(monitor, scope, set(), options)]
        from_warmup = set(scope.tracked)
        for _ in range(repeats):
            before = set(scope.tracked)
            function()
            totals.append(_totals(monitor, scope, before, options))
        for kind in totals[-1]:
            if not all(later[kind] > earlier[kind] for earlier, later in itertools.pairwise(totals)):
                continue
            show = in_bytes if KINDS[kind].counts_bytes else str
            line = "grows", f"on each of {repeats} calls after the warm-up: {', '.join(show(t[kind]) for t in totals)}"
            grown = [item for item in scope.tracked if item.kind == kind and item not in from_warmup]
            with monitor.checking(scope, options):
                groups = group_parts(grown, context, everything=True)
                leaks = [leak for group in groups if (leak := group.describe(context))]
                look_for_holders(leaks, context)
                found = monitor.mark_reported(scope, to_findings(join_by_tensor(leaks), scope, options, context))
                findings += [replace(finding, details=(line, *finding.details)) for finding in found]
    return findings


def _totals(monitor: Monitor, scope: OwnerScope, old: set[Tracked], options: CheckOptions) -> collections.Counter[str]:
    """The live total of each kind, after what is not `old` has had its chance to go away."""
    context = monitor.context
    totals: collections.Counter[str] = collections.Counter()
    monitor.poll()
    with monitor.checking(scope, options):
        new = [item for item in scope.tracked if item not in old and item.holdable]
        wait_and_collect(group_parts(new, context), scope, options, context)
        for item in context.alive(scope.tracked):
            if item.holdable and item.kind not in context.options.kinds_off:
                totals[item.kind] += item.weight()
    return totals
