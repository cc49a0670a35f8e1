"""Telling a cache from a registry, for the baseline.

A cache is filled once, by whichever test comes first, so its leak must be accepted for any test. A registry grows with
each caller, so its leak is accepted only for the tests that have it today. The path from a global tells them apart: a
cache is filled outside the owner's own code, under a constant key, with no list or set on the way.
"""

import collections
import dis
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from pytest_torchguard.blame.cache_keys import are_constant, step_text
from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import Holder
from pytest_torchguard.blame.older import methods_of
from pytest_torchguard.heap.handles import attributes, is_a, module_file
from pytest_torchguard.heap.paths import LRU_CACHE, Step, is_container
from pytest_torchguard.model import CacheSlot
from pytest_torchguard.system.source_files import CodeOrigin, RawFrame, is_inside
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope, Tracked


def cache_slot(group: Group, holders: list[Holder], scope: OwnerScope, context: TrackerContext) -> CacheSlot | None:
    """The place that the leak fills. Of several, it is one in a cache."""
    calls = [frame for frame in group.main_part.creation.stack if not is_inside(frame, scope.code)]
    slots = [_on_the_path(group, holder, calls, scope, context) for holder in holders if holder.steps]
    slot = min(slots, key=lambda slot: slot.sort != "cache") if slots else _of_a_function(group, calls, context)
    return context.shared(_Fillers).unless_refilled(slot, group) if slot and slot.sort == "cache" else slot


def _on_the_path(
    group: Group, holder: Holder, calls: list[RawFrame], scope: OwnerScope, context: TrackerContext
) -> CacheSlot:
    steps = _as_far_as_filled(group, holder.steps, calls, context)
    starts = tuple(itertools.accumulate(step_text(step, context.sources) for step in holder.steps))
    is_cache = (
        not any(map(_grows, steps))
        and are_constant(steps, group.main_part.creation.stack, scope.owner, context.sources)
        and not _is_filled_by(scope.code, steps, context)
    )
    if code := next(filter(None, (_filler_of(step.source) for step in steps)), None):
        frame = code.co_filename, code.co_firstlineno, code.co_name
    else:
        file = module_file(holder.module)
        frame = next((each for each in calls if each[0] == file and "<" not in each[2]), (file, 1, "<module>"))
    return CacheSlot(
        context.sources.frames([frame])[0], starts[len(steps) - 1], starts, "cache" if is_cache else "other"
    )


def _as_far_as_filled(
    group: Group, steps: Sequence[Step], calls: list[RawFrame], context: TrackerContext
) -> Sequence[Step]:
    """The path up to the first object that was made in one go with the leak. How that holds its parts is no matter."""
    is_one_of_many = group.composite is None and group.main_part.counted_as() is None  # as a model's tensors are
    has_a_helper = any(context.sources.code_origin(file) is not CodeOrigin.PLATFORM for file, _, _ in calls)
    for end, step in enumerate(steps, 1):
        if has_a_helper and is_a(step.source, logging.Logger):
            return steps[:end]  # its handlers are a list, but the usual cache: `if not logger.handlers:`
        makers = [_filler_of(step.source), *methods_of(type(step.target), {"__init__"})]
        if any(is_inside(frame, code) for code in makers for frame in calls):
            return steps[:end]
        if is_one_of_many and not (is_container(step.target) or is_older(step.target, context)):
            return steps[:end]
    return steps


def is_older(item: object, context: TrackerContext) -> bool:
    """Whether it was there before any test, so that a path only passes through it."""
    maker = context.ages.maker_of(item)
    return is_a(item, type) or type(item) in (FunctionType, LRU_CACHE) or bool(maker and maker.owner.type != "test")


def _filler_of(cache: object) -> CodeType | None:
    """The function with which this `lru_cache` or `defaultdict` fills itself."""
    function = attributes(cache).get("__wrapped__") if type(cache) is LRU_CACHE else None
    if type(cache) is collections.defaultdict:
        function = cache.default_factory
    return function.__code__ if type(function) is FunctionType else None


def _grows(step: Step) -> bool:
    """Whether the next caller's object would go beside this one, as in a list."""
    has_keys = type(step.source) is LRU_CACHE or is_a(step.source, dict) or is_a(step.source, tuple)
    return not step.name and (not has_keys or step.text.startswith(".<"))


def _is_filled_by(code: CodeType | None, steps: Sequence[Step], context: TrackerContext) -> bool:
    """Whether this code names the variable or attribute in which the path leaves what was there before."""
    behind_caches = itertools.takewhile(lambda step: not _filler_of(step.source), reversed(steps))
    filled = [step for step in behind_caches if step.name and not is_older(step.target, context)]
    return bool(code and filled and not _filler_of(filled[-1].target) and filled[-1].name in _names_in(code))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if type(inner) is CodeType for name in _names_in(inner))


def _of_a_function(group: Group, calls: list[RawFrame], context: TrackerContext) -> CacheSlot | None:
    """No path leads to a bare thread or descriptor. But the function that made it may show that it runs only once."""
    sources = context.sources
    calls = [frame for frame in calls if sources.code_origin(frame[0]) is not CodeOrigin.PLATFORM]
    modules = map(attributes, list(sys.modules.values()) if calls else ())
    by_file = {file: members for members in modules if type(file := members.get("__file__")) is str}
    for frame in reversed(calls):
        members = by_file.get(frame[0], {})
        if name := group.main_part.made_once_by(frame) or _runs_once_by(frame, members, group):
            return CacheSlot(sources.frames([frame])[0], name, (name,), "cache")
    return None


def _runs_once_by(frame: RawFrame, members: dict[str, Any], group: Group) -> str:
    """The cache or the flag, if any, that keeps this function of a module from making a second one."""
    function = members.get(frame[2])
    if (code := _filler_of(function)) and is_inside(frame, code):
        return "" if code.co_argcount or code.co_kwonlyargcount else f"{frame[2]}()"
    if type(function) is FunctionType and is_inside(frame, function.__code__):
        return min(_flags_of(function.__code__, members, group), default="")
    return ""


def _flags_of(code: CodeType, members: dict[str, Any], group: Group) -> Iterator[str]:
    """The globals that it both reads and sets, as `STARTED`. A counter is none, but the leak's own number is."""
    uses = {(each.opname, each.argval) for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    for name in (name for use, name in uses if use == "STORE_GLOBAL" and ("LOAD_GLOBAL", name) in uses):
        if type(value := members.get(name)) is not int or ("number", value) in group.main_part.handles():
            yield name


class _Fillers:
    """What has filled each slot. If one is filled again while that is still there, it was no cache after all."""

    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        self._parts: dict[object, Tracked] = {}

    def unless_refilled(self, slot: CacheSlot, group: Group) -> CacheSlot:
        part = group.main_part
        if part.counted_as() is None and not group.composite:
            return slot  # a cached model may gain tensors later
        earlier = self._parts.get(key := (slot.frame.file, slot.name, group.kind), part)
        if earlier.creation.scope.owner != part.creation.scope.owner and self._context.alive([earlier]):
            return slot._replace(sort="refilled")
        self._parts[key] = part
        return slot
