"""What an older object makes for itself is its owner's, and not that of the test during which it happens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from types import CodeType, FunctionType

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import by_exact_handle
from pytest_torchguard.heap.handles import ANY_NATIVE_OBJECT, attributes, class_attributes, native_handle
from pytest_torchguard.heap.paths import Step, follow, is_container
from pytest_torchguard.heap.walk import Walk
from pytest_torchguard.system.source_files import is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope, PartType


def makers_of_older(groups: list[Group], scope: OwnerScope, context: TrackerContext) -> dict[Group, OwnerScope]:
    """For each group that is such a part, the scope that has made the object."""
    makers = {}
    for group in groups:
        whole = _whole(group, context)
        if whole is None and not is_running_by_itself(group):
            whole = object_that_made(group, scope, context)
        if (maker := None if whole is None else context.ages.maker_of(whole)) and maker.comes_before(scope):
            makers[group] = maker
    return makers


def is_running_by_itself(group: Group) -> bool:
    """Such a part does not end when its object lets go of it, so each call may leave one more."""
    return group.main_part.part_type in (PartType.PROCESS, PartType.THREAD)


def _whole(group: Group, context: TrackerContext) -> object:
    """Its composite, if that is known to make its parts late."""
    if group.composite is None or not context.ages.is_watched(instance := group.composite.ref()):
        return None
    # Only an executor starts processes unasked. A Manager is told to, by `start()`.
    return instance if group.composite.type.reusable or group.main_part.part_type is not PartType.PROCESS else None


def object_that_made(group: Group, scope: OwnerScope, context: TrackerContext) -> object:
    """An older object that has it as an attribute, and in whose own method it was made. None if there is none."""
    stack = [frame for frame in group.main_part.creation.stack if not is_inside(frame, scope.code)]
    called = {(file, function) for file, _, function in stack if function != "__init__"}
    if not called:
        return None
    candidates = _older_with_method(scope, context, lambda code: (code.co_filename, code.co_name) in called)
    return next((steps[0].source for steps in _parts(candidates, by_exact_handle([group], context))), None)


def any_gained_a_native_object(scope: OwnerScope, context: TrackerContext) -> bool:
    """As a dataset does that opens its store on first use. We can't see which descriptors such an object holds."""
    known = context.ages.native_objects
    gained = [
        steps[-1].target
        for steps in _parts(list(context.ages.older_than(scope)), {ANY_NATIVE_OBJECT})
        if native_handle(steps[-1].target) not in known
        if any(steps[0].name in code.co_names for code in _methods(type(steps[0].source)) if code.co_name != "__init__")
    ]
    known.update(map(native_handle, gained))
    return bool(gained)


def _older_with_method(scope: OwnerScope, context: TrackerContext, fits: Callable[[CodeType], bool]) -> list[object]:
    older = list(context.ages.older_than(scope))
    classes = {id(type(each)): type(each) for each in older}
    fitting = {key for key, cls in classes.items() if any(map(fits, _methods(cls)))}
    return [each for each in older if id(type(each)) in fitting]


def _parts(objects: list[object], wanted: Collection[Hashable]) -> Iterator[list[Step]]:
    """The ways from them to what is wanted, but not through a list or a dict, which may grow with each call."""
    walk = Walk(wanted)
    for _, item in walk.nearby(objects):
        steps = list(follow(walk.chain_to(item)))
        if steps and all(step.name or not is_container(step.source) for step in steps):
            yield steps


def _methods(cls: type) -> Iterator[CodeType]:
    """Also those behind a decorator or a property."""
    for base in type.__dict__["__mro__"].__get__(cls):
        for member in list(class_attributes(base).values()):
            inner = [member.fget] if type(member) is property else list(attributes(member).values())
            yield from (each.__code__ for each in (member, *inner) if type(each) is FunctionType)
