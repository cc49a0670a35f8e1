"""What a wider fixture holds is that fixture's, even if a test created it."""

from collections.abc import Iterable

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.heap import reached
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.handles import is_handle
from pytest_torchguard.tracking.tracked import OwnerScope


def split_by_fixture(
    groups: list[Group], fixtures: list[OwnerScope], context: TrackerContext
) -> tuple[list[Group], dict[OwnerScope, list[Group]]]:
    """The groups that no fixture holds, and those that each fixture does."""
    of_fixtures = {}
    for fixture in fixtures:
        # Once a composite is gone, its parts are about to go too, or else nobody holds them.
        candidates = [group for group in groups if not group.composite or group.composite.ref() is not None]
        held = set(held_by(fixture.roots(), candidates, context)) if candidates else set()
        # What a fixture's thread has created goes with that thread.
        creations = {part.creation for group in held for part in group.parts}
        held.update(group for group in groups if group.lead.creation.thread in creations)
        of_fixtures[fixture] = [group for group in groups if group in held]
        groups = [group for group in groups if group not in held]
    return groups, of_fixtures


def held_by(roots: Iterable[object], groups: list[Group], context: TrackerContext) -> list[Group]:
    """The groups that can be reached from these objects."""
    handles = {group: group.handles() for group in groups}
    # Don't match a descriptor or a pid by its number alone: unrelated objects hold small ints too.
    # The roots must also reach one of the functions that obtained the number.
    code = {
        group: {
            ("code", file, function)
            for file, _, function in group.lead.creation.stack
            if context.sources.code_origin(file) is not CodeOrigin.PLATFORM
        }
        for group in groups
        if any(is_handle(handle, "number") for handle in handles[group])
    }
    found = reached(roots, set().union(*handles.values(), *code.values()))
    return [
        group
        for group in groups
        if any(not is_handle(handle, "number") or code[group] & found for handle in handles[group] & found)
    ]
