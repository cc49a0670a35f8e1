"""What a wider fixture, an older object or the test runner holds is not the test's leak, though the test created it."""

import collections
from collections.abc import Hashable, Iterable

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import chains_to
from pytest_torchguard.blame.older import makers_of_older
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.heap.handles import is_handle
from pytest_torchguard.heap.roots import user_globals
from pytest_torchguard.heap.walk import Walk
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked


def keep_own(groups: list[Group], scope: OwnerScope, of_runner: list[object], scopes: Scopes) -> list[Group]:
    """Hand each other owner what is its own, and return the rest, less what the runner's objects hold."""
    context = scopes.context
    owners = _held_by_fixtures(groups, scopes.fixtures, context)
    owners |= _likely_fixtures([group for group in groups if group not in owners], scopes)
    for group, fixture in owners.items():
        _hand_over(group, scope, fixture, scopes)
    for kind, fixture in {
        (group.main_part.kind, fixture) for group, fixture in owners.items() if group.main_part.native
    }:
        context.faults.attempt(kind, None, scopes.trackers[kind].note_fixture, fixture)
    older = makers_of_older([group for group in groups if group not in owners], scope, context)
    for group, maker in older.items():
        _hand_over(group, scope, maker, scopes)
    groups = [group for group in groups if group not in owners and group not in older]
    runners = held_by(of_runner, groups, context)
    return [group for group in groups if group not in runners]


def _hand_over(group: Group, source: OwnerScope, scope: OwnerScope, scopes: Scopes) -> None:
    scopes.move(group.parts, source, scope)
    for part in group.parts:
        part.creation.handed_over = True


def _held_by_fixtures(
    groups: list[Group], fixtures: list[OwnerScope], context: TrackerContext
) -> dict[Group, OwnerScope]:
    owners: dict[Group, OwnerScope] = {}
    for fixture in fixtures:
        # Once a composite is gone, its parts are about to go too, or else nobody holds them.
        candidates = [group for group in groups if not group.composite or group.composite.ref() is not None]
        held = held_by(fixture.roots(), candidates, context)
        # What a fixture's thread has created goes with that thread.
        creations = {part.creation for group in held for part in group.parts}
        owners |= {group: fixture for group in groups if group in held or group.main_part.creation.thread in creations}
        groups = [group for group in groups if group not in owners]
    return owners


def _likely_fixtures(groups: list[Group], scopes: Scopes) -> dict[Group, OwnerScope]:
    """No handle may lead to what native code has made, so its tracker is asked. A global of the user's has priority."""
    context, native = scopes.context, {group.main_part: group for group in groups if group.main_part.native}
    likely: dict[Tracked, OwnerScope] = {}
    for kind, tracker in scopes.trackers.items() if scopes.fixtures else ():
        if left := [part for part in native if part.kind == kind]:
            likely |= context.faults.attempt(
                kind, dict[Tracked, OwnerScope](), tracker.likely_fixtures, left, scopes.fixtures
            )
    in_globals = chains_to([native[part] for part in likely], user_globals(context.sources), context) if likely else {}
    return {native[part]: fixture for part, fixture in likely.items() if native[part] not in in_globals}


def held_by(roots: Iterable[object], groups: list[Group], context: TrackerContext) -> set[Group]:
    """The groups that can be reached from these objects."""
    if not (groups and (roots := [root for root in roots if root is not None])):
        return set()
    groups_of: dict[Hashable, list[Group]] = collections.defaultdict(list)
    for group in groups:
        handles = group.handles(context)
        # Unrelated objects hold small ints too. So the roots must also reach a function that obtained the number.
        if any(is_handle(handle, "number") for handle in handles):
            origin_of, stack = context.sources.code_origin, group.main_part.creation.stack
            handles |= {("code", file, name) for file, _, name in stack if origin_of(file) is not CodeOrigin.PLATFORM}
        for handle in handles:
            groups_of[handle].append(group)
    holdable = {group for each in groups_of.values() for group in each}
    by_number: set[Group] = set()
    by_code: set[Group] = set()
    held: set[Group] = set()
    for handle, _ in Walk(groups_of).matches(roots) if holdable else ():
        found = by_number if is_handle(handle, "number") else by_code if is_handle(handle, "code") else held
        found.update(groups_of[handle])
        held.update(group for group in groups_of[handle] if group in by_number and group in by_code)
        if len(held) == len(holdable):
            break
    return held
