"""The check: what has an owner left behind? `_find` has its steps, and each step has a file of its own.

A leak takes these forms on its way:

    Tracked    one resource, which knows who made it and whether it is still alive
    Group      all the resources of one object, such as a Pool's processes and pipes
    Leak       a group as it was described at one moment
    Finding    the leaks of one line in words, with their verdict. It is plain data
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pytest_torchguard.blame.findings import Reported, to_findings
from pytest_torchguard.blame.groups import group_parts
from pytest_torchguard.blame.leaks import Leak, add_up, describe, without_small_totals
from pytest_torchguard.blame.meanwhile import Meanwhile
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.ownership import keep_own
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.blame.settling import Settling
from pytest_torchguard.tracking.tracked import Hint, OwnerScope, Tracked

T = TypeVar("T")
_BLAME = "blame"


def _find(tracked: Iterable[Tracked], of_runner: list[object], settling: Settling, scopes: Scopes) -> list[Reported]:
    scope, options, context = settling.scope, settling.options, scopes.context
    left = _left_of(tracked, scope, options, scopes)
    meanwhile, found = Meanwhile(left, scope, scopes), list[Leak]()
    while left:
        groups = without_small_totals(group_parts(left, context), context)  # the parts of one object, together
        groups = keep_own(groups, scope, of_runner, scopes)  # an older object, a fixture or the runner may hold it
        leaks = describe(groups, options.rules, context)  # now, because a collection may take the object away
        decided = {leak for leak in leaks if leak.is_allowed or (meanwhile.started(leak) and settling.is_over)}
        found += [leak for leak in leaks if leak in decided]
        found += settling.settle(add_up([leak for leak in leaks if leak not in decided], context))  # wait and collect
        left = _left_of(meanwhile.left_by_ended_threads(found), scope, options, scopes)  # as by a repeating timer
    found += settling.gone_with_self(found)
    events = _left_of(meanwhile.events(found), scope, options, scopes)  # as when a finalizer has raised
    found += describe(group_parts(events, context), options.rules, context)
    return to_findings(found, scope, context)  # each with what keeps it alive


def _left_of(tracked: Iterable[Tracked], scope: OwnerScope, options: CheckOptions, scopes: Scopes) -> list[Tracked]:
    """What counts of these resources, and of those that their hints lead to."""
    context, left = scopes.context, list(tracked)
    for hint in [item for item in left if isinstance(item, Hint) and context.alive([item])]:
        found: list[Tracked] = context.ask(hint, [], hint.search)
        scopes.move(found, scope, hint.creation.scope)
        left += found
    counted = (context.ask(item, None, options.what_counts, item) for item in left)
    return [item for item in counted if item is not None]


def check(scopes: Scopes, scope: OwnerScope, options: CheckOptions, early: Sequence[Reported] = ()) -> list[Reported]:
    """Each leak is returned once, by the first check that finds it. `early` is the result of `check_early`."""
    context, settling = scopes.context, Settling(scope, options, scopes.context)

    def find() -> list[Reported]:
        with context.clock.timing():
            options.runner.drop()
        scopes.poll()  # a context manager that only a traceback kept has put its setting back by now
        return _find(scope.tracked, options.runner.permanent(), settling, scopes)

    found = checking(scopes, scope, find) or []
    ended_by_others = [each for each in early if not context.alive(each.parts)]
    return ended_by_others + mark_reported(scopes, scope, found)


def check_early(scopes: Scopes, scope: OwnerScope, options: CheckOptions) -> list[Reported]:
    """For the time before someone else's clean-up, if the runner can't let go of the owner's objects yet.

    A leak that this clean-up happens to end is then still reported, by the `check` that follows.
    """
    runner, settling = options.runner, Settling(scope, options, scopes.context)

    def find() -> list[Reported]:
        return _find(scope.tracked, runner.permanent() + runner.droppable(), settling, scopes)

    return checking(scopes, scope, find) or []


def preview(scopes: Scopes, tracked: list[Tracked], options: CheckOptions) -> list[Reported]:
    """What a check of the running owner would say of these resources. They stay where they are, and unreported."""
    scope, homes = scopes.context.current, {item: item.creation.scope for item in tracked}
    settling = Settling(scope, options, scopes.context)
    found = checking(scopes, scope, lambda: _find(tracked, [], settling, scopes)) or []
    for item, home, now in [(item, home, item.creation.scope) for item, home in homes.items()]:
        scopes.move([item], now, home)
    return found


def mark_reported(scopes: Scopes, scope: OwnerScope, reported: list[Reported]) -> list[Reported]:
    parts = [part for each in reported for part in each.parts]
    for part in parts:
        if part.creation.composite:
            part.creation.composite.reported = True
    scopes.retire(scope, parts)
    return reported


def checking(scopes: Scopes, scope: OwnerScope, work: Callable[[], T]) -> T | None:
    """Do the work of a check. After a fault in the engine itself, all checks give None.

    If a signal handler raises, a test that is running gets that error. Otherwise the work is done again.
    """
    context = scopes.context
    inside_test = scope is context.current
    outlasted = () if inside_test else (BaseException,)
    # The scope runs again, so that an error in one of its objects' finalizers is its own.
    running = contextlib.nullcontext() if inside_test else scopes.running(scope)
    try:
        with context.clock.paused(), context.faults.outlasting(*outlasted), context.check_under_way(), running:
            return context.faults.attempt(_BLAME, None, work)
    finally:
        if inside_test:
            scopes.end_check()
