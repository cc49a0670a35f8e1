"""What a wider fixture holds is that fixture's, even if a test created it."""

import os
from collections.abc import Iterable

from pytest_torchguard.blame.groups import Group, note_if_given_up
from pytest_torchguard.blame.heap import MOST_STEPS, Walk, reached
from pytest_torchguard.blame.holders import exact_handles, held_from
from pytest_torchguard.blame.native_objects import native_objects, new_in_user_globals
from pytest_torchguard.blame.roots import user_globals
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
        held = set(held_by(fixture.roots(), candidates, context, f"fixture {fixture.owner.name}") if candidates else ())
        # What a fixture's thread has created goes with that thread.
        creations = {part.creation for group in held for part in group.parts}
        held.update(group for group in groups if group.main_part.creation.thread in creations)
        of_fixtures[fixture] = [group for group in groups if group in held]
        groups = [group for group in groups if group not in held]
    if native := [group for group in groups if group.main_part.native]:
        owners = _fixtures_that_opened(native, fixtures, context)
        for group, fixture in owners.items():
            of_fixtures[fixture].append(group)
        groups = [group for group in groups if group not in owners]
    return groups, of_fixtures


def _fixtures_that_opened(
    groups: list[Group], fixtures: list[OwnerScope], context: TrackerContext
) -> dict[Group, OwnerScope]:
    """A fixture's store or client may open files and sockets long after its set-up, and no handle leads to them."""
    if not fixtures:
        return {}
    of_test = held_from([user_globals(context.sources)], groups)
    groups = [group for group in groups if group not in of_test]
    objects = {fixture: native_objects(fixture.roots()) for fixture in fixtures}
    test_left_an_object = bool(new_in_user_globals(context).difference(*objects.values()))

    owners: dict[Group, OwnerScope] = {}
    for fixture in reversed(fixtures):
        has_new_object = bool(objects[fixture] - context.old_native_objects)
        files = [item for item in fixture.tracked if item.native] if objects[fixture] else []
        own_files = tuple(item.native_path for item in files if item.native_path)
        # SQLite's files, whose holder we know, say nothing about the others in their folder.
        opaque = [item for item in files if any(is_handle(handle, "name") for handle in item.handles())]
        own_folders = {os.path.dirname(item.native_path) for item in opaque}
        named = reached(fixture.roots(), {name for group in groups for name in _file_and_folders(group)})
        for group in groups:
            path = group.main_part.native_path
            if path.startswith(own_files):  # as with `runs.db` and `runs.db.wal`
                is_fixtures = True
            elif test_left_an_object:
                is_fixtures = has_new_object and not named.isdisjoint(_file_and_folders(group))
            else:
                is_fixtures = has_new_object or os.path.dirname(path) in own_folders or ("name", path) in named
            if is_fixtures:
                owners.setdefault(group, fixture)
    return owners


def _file_and_folders(group: Group) -> list[tuple[str, str]]:
    """The handles of a native file's path, and of the two folders above it."""
    path = group.main_part.native_path
    folder = os.path.dirname(path)
    return [("name", each) for each in (path, folder, os.path.dirname(folder)) if each]


def held_by(roots: Iterable[object], groups: list[Group], context: TrackerContext, whose: str) -> list[Group]:
    """The groups that can be reached from these objects. `whose` names the objects, in case the search gives up."""
    # A native file's path is too weak a sign here. `_fixtures_that_opened` weighs it.
    handles = {group: exact_handles(group) if group.main_part.native else group.handles() for group in groups}
    # Don't match a descriptor or a pid by its number alone: unrelated objects hold small ints too.
    # The roots must also reach one of the functions that obtained the number.
    code = {
        group: {
            ("code", file, function)
            for file, _, function in group.main_part.creation.stack
            if context.sources.code_origin(file) is not CodeOrigin.PLATFORM
        }
        for group in groups
        if any(is_handle(handle, "number") for handle in handles[group])
    }
    walk = Walk(set().union(*handles.values(), *code.values()), MOST_STEPS, class_data=False)
    found = walk.reached(roots)
    held = [
        group
        for group in groups
        if any(not is_handle(handle, "number") or code[group] & found for handle in handles[group] & found)
    ]
    note_if_given_up(walk, set(groups).difference(held), f"whether {whose} holds it")
    return held
