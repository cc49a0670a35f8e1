"""Telling a cache from a registry, for the baseline.

A cache is filled once, by whichever test comes first, so its leak must be accepted for any test. A registry grows with
each caller, so its leak is accepted only for the tests that have it today. A global holds the resource in both cases,
but only a cache looks whether it has one before it makes one.
"""

import collections
import enum
import gc
import itertools
import linecache
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import CodeType, FunctionType

from pytest_torchguard.blame.conditions import conditions_at
from pytest_torchguard.blame.groups import Group
from pytest_torchguard.heap.handles import attributes, is_a
from pytest_torchguard.heap.paths import LRU_CACHE, Step
from pytest_torchguard.masking import masked
from pytest_torchguard.model import CacheSlot
from pytest_torchguard.system.source_files import RawFrame, SourceFiles, is_inside

_UNNAMED = "..."


def cache_slot(
    group: Group, steps: Sequence[Step], own_code: CodeType | None, sources: SourceFiles
) -> CacheSlot | None:
    """The place in a cache that the leak fills, if any. `steps` lead to it from a global, and may be unknown."""
    stack = group.main_part.creation.stack
    # No other test runs the owner's own code. Comprehensions are left out, because Python 3.12 gives them no frame.
    shared = [frame for frame in stack if not is_inside(frame, own_code) and not frame[2].endswith("comp>")]
    if found := _on_the_path(group, shared, steps):
        frame, slot_steps = found
        name = masked("".join(_text(step, sources) for step in slot_steps))
        return CacheSlot(sources.frames([frame])[0], name, _is_repeatable(name, stack))
    # These two are plain from the source alone, even if nothing holds the resource, as with a bare thread.
    for frame in reversed(shared):
        conditions = conditions_at(*frame[:2])
        if conditions.runs_once or conditions.filled_globals:
            name = f"{frame[2]}()" if conditions.runs_once else min(conditions.filled_globals)
            return CacheSlot(sources.frames([frame])[0], name)
    return None


def _on_the_path(group: Group, shared: list[RawFrame], steps: Sequence[Step]) -> tuple[RawFrame, Sequence[Step]] | None:
    """The frame that found the cache empty, and the steps as far as what it then stored."""
    if not (shared and steps):
        return None
    for end, step in enumerate(steps, 1):
        if frame := _call_made_by(step.source, shared):
            return frame, steps[:end]
        if frame := next((each for each in shared if step.name in conditions_at(*each[:2]).missing), None):
            is_keyed = end < len(steps) and is_a(steps[end].source, dict)
            return frame, steps[: end + is_keyed]
        replaced = any(step.name in conditions_at(*each[:2]).replaced for each in group.main_part.creation.stack)
        if replaced or not (step.name or is_a(step.source, dict) or type(step.source) is LRU_CACHE):
            return None  # the next caller puts another object there, or into the next place of a list
    # A cached executor starts its threads later, in a call that looks at no cache.
    methods = [frame for frame in shared if group.composite and frame[0] == group.composite.file]
    return (methods[-1], steps) if methods and all(function != "__init__" for _, _, function in methods) else None


def _call_made_by(cache: object, frames: list[RawFrame]) -> RawFrame | None:
    """The frame of the function with which this `lru_cache` or `defaultdict` fills itself."""
    function = attributes(cache).get("__wrapped__") if type(cache) is LRU_CACHE else None
    if type(cache) is collections.defaultdict:
        function = cache.default_factory
    code = function.__code__ if type(function) is FunctionType else None
    return next((frame for frame in reversed(frames) if is_inside(frame, code)), None)


def _text(step: Step, sources: SourceFiles) -> str:
    """Like `step.text`, but with the arguments of a cached call, and with paths as they are on every machine."""
    if type(step.source) is LRU_CACHE and not step.name:
        return next((f"({_key_text(key, sources)})" for key in _keys_of_result(step.source, step.target)), step.text)
    if is_a(step.source, dict) and not step.name:
        keys = (key for key, value in list(dict.items(step.source)) if value is step.target)
        return next((f"[{_key_text(key, sources)}]" for key in keys), step.text)
    return step.text


def _keys_of_result(cache: object, result: object) -> Iterator[object]:
    # With a size limit, the cache refers to each key just before its result. Without one, it has a dict of them.
    referents = gc.get_referents(cache)
    yield from (key for key, value in itertools.pairwise(referents) if value is result)
    for table in referents:
        if type(table) is dict:
            yield from (key for key, value in list(table.items()) if value is result)


def _key_text(key: object, sources: SourceFiles) -> str:
    """It calls no `repr` of the user's."""
    if is_a(key, PurePath):
        key = PurePath.__str__(key)
    if type(key) is str:
        return repr(sources.short(key) if os.path.isabs(key) else key)
    if type(key) is tuple:  # lru_cache puts a bare object before the keyword arguments
        return ", ".join(_key_text(part, sources) for part in key if type(part) is not object)
    if is_a(key, enum.Enum):
        return str(attributes(key).get("_name_"))
    if type(key) is FunctionType or is_a(key, type):
        return str(key.__name__ if type(key) is FunctionType else type.__dict__["__name__"].__get__(key))
    is_torch_constant = type.__repr__(type(key)) in ("<class 'torch.dtype'>", "<class 'torch.device'>")
    return repr(key) if is_torch_constant or type(key) in (int, float, bool, bytes, type(None)) else _UNNAMED


def _is_repeatable(name: str, stack: Sequence[RawFrame]) -> bool:
    """False if a key is an object, or else a long number or an outside path that the code does not spell out."""
    doubtful = re.findall(r"\d{3,}|(?<=')(?:/|\w:\\)[^']+", name)
    files = {file for file, _, _ in stack} if doubtful else ()
    source = "".join(line for file in files for line in linecache.getlines(file))
    return _UNNAMED not in name and all(part in source for part in doubtful)
