"""What an older object makes for itself is its owner's, and not that of the test during which it happens."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterator
from types import CodeType, FunctionType

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import by_exact_handle
from pytest_torchguard.heap.handles import ANY_NATIVE_OBJECT, attributes, class_attributes, mro_of, native_handle
from pytest_torchguard.heap.paths import Step, follow, is_container
from pytest_torchguard.heap.walk import Walk
from pytest_torchguard.system.source_files import is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope, PartType


def makers_of_older(groups: list[Group], scope: OwnerScope, context: TrackerContext) -> dict[Group, OwnerScope]:
    """For each group that is such a part, the scope that has made the object."""
    wholes = {group: whole for group in groups if (whole := _whole(group, context)) is not None}
    others = [group for group in groups if group not in wholes and not is_running_by_itself(group)]
    wholes |= objects_that_made(others, scope, context)
    makers = {group: context.ages.maker_of(whole) for group, whole in wholes.items()}
    return {group: maker for group, maker in makers.items() if maker and maker.comes_before(scope)}


def is_running_by_itself(group: Group) -> bool:
    """Such a part does not end when its object lets go of it, so each call may leave one more."""
    return group.main_part.part_type in (PartType.PROCESS, PartType.THREAD)


def _whole(group: Group, context: TrackerContext) -> object:
    """Its composite, if that is known to make its parts late."""
    if group.composite is None or not context.ages.is_watched(instance := group.composite.ref()):
        return None
    # Only an executor starts processes unasked. A Manager is told to, by `start()`.
    return instance if group.composite.type.reusable or group.main_part.part_type is not PartType.PROCESS else None


def objects_that_made(groups: list[Group], scope: OwnerScope, context: TrackerContext) -> dict[Group, object]:
    """For each group that an older object has as an attribute, and has made in a method of its own, that object."""
    by_calls = collections.defaultdict(list)
    for group in groups:
        stack = (frame for frame in group.main_part.creation.stack if not is_inside(frame, scope.code))
        by_calls[frozenset((file, function) for file, _, function in stack if function != "__init__")].append(group)
    found: dict[Group, object] = {}
    for calls, same in by_calls.items():
        if calls and (candidates := _with_a_method_among(calls, list(context.ages.older_than(scope)))):
            groups_of = by_exact_handle(same, context)
            for handle, steps in _parts(candidates, groups_of):
                found |= dict.fromkeys(groups_of[handle], steps[0].source)
    return found


def any_gained_a_native_object(scope: OwnerScope, context: TrackerContext) -> bool:
    """As a dataset does that opens its store on first use. We can't see which descriptors such an object holds."""
    known = context.ages.native_objects
    gained = [
        steps[-1].target
        for _, steps in _parts(list(context.ages.older_than(scope)), {ANY_NATIVE_OBJECT})
        if native_handle(steps[-1].target) not in known
        if any(
            steps[0].name in code.co_names for code in methods_of(type(steps[0].source)) if code.co_name != "__init__"
        )
    ]
    known.update(map(native_handle, gained))
    return bool(gained)


def _with_a_method_among(calls: Collection[tuple[str, str]], objects: list[object]) -> list[object]:
    names, classes = {name for _, name in calls}, {id(type(each)): type(each) for each in objects}
    fitting = {
        key
        for key, cls in classes.items()
        if any((code.co_filename, code.co_name) in calls for code in methods_of(cls, names))
    }
    return [each for each in objects if id(type(each)) in fitting]


def _parts(objects: list[object], wanted: Collection[Hashable]) -> Iterator[tuple[Hashable, list[Step]]]:
    """The ways from them to what is wanted, but not through a list or a dict, which may grow with each call."""
    walk = Walk(wanted)
    for handle, item in walk.nearby(objects):
        steps = list(follow(walk.chain_to(item)))
        if steps and all(step.name or not is_container(step.source) for step in steps):
            yield handle, steps


def methods_of(cls: type, names: set[str] | None = None) -> Iterator[CodeType]:
    """All of them, or those with these names. Also those behind a decorator or a property."""
    for members in map(class_attributes, mro_of(cls)):
        for member in [members[name] for name in names or members if name in members]:
            inner = [member.fget] if type(member) is property else list(attributes(member).values())
            yield from (each.__code__ for each in (member, *inner) if type(each) is FunctionType)
