"""The keys on a path through a cache: how to write them, and whether they will be the same in the next run."""

import enum
import gc
import itertools
import linecache
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import FunctionType

from pytest_torchguard.heap.handles import attributes, is_a, name_of
from pytest_torchguard.heap.paths import LRU_CACHE, Step
from pytest_torchguard.masking import masked
from pytest_torchguard.model import Owner
from pytest_torchguard.system.source_files import RawFrame, SourceFiles

_UNNAMED = "..."
_LONG_NUMBER_OR_OUTSIDE_PATH = r"\d{3,}|(?<=')(?:/|\w:\\)[^']+"


def step_text(step: Step, sources: SourceFiles) -> str:
    """Like `step.text`, but with the arguments of a cached call, and with paths as they are on every machine."""
    texts: Iterator[str] = iter(())
    if type(step.source) is LRU_CACHE and not step.name:
        texts = (f"({_key_text(key, sources)})" for key in _keys_of_result(step.source, step.target))
    elif is_a(step.source, dict) and not step.name:
        keys = (key for key, value in list(dict.items(step.source)) if value is step.target)
        texts = (f"[{_key_text(key, sources)}]" for key in keys)
    return masked(next(texts, step.text))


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
        return str(key.__name__ if type(key) is FunctionType else name_of(key))
    is_torch_constant = type.__repr__(type(key)) in ("<class 'torch.dtype'>", "<class 'torch.device'>")
    return repr(key) if is_torch_constant or type(key) in (int, float, bool, bytes, type(None)) else _UNNAMED


def are_constant(steps: Sequence[Step], stack: Sequence[RawFrame], owner: Owner, sources: SourceFiles) -> bool:
    """False for an object, and for what may be a pid, a temporary path or a counter, unless the code spells it out."""
    for step in (step for step in steps if not step.name):
        text = step_text(step, sources)
        doubtful = re.findall(_LONG_NUMBER_OR_OUTSIDE_PATH, text)
        # A registry numbers its keys. A short number is somewhere in every file, so only the calling lines count.
        short: list[str] = []
        for word in re.findall(r"\w*\d\w*", text) if is_a(step.source, dict) else ():
            (doubtful if len(word) > 2 else short).append(word)
        files = {file for file, _, _ in stack} if doubtful else ()
        in_files = "".join([owner.name, *(line for file in files for line in linecache.getlines(file))])
        lines = (linecache.getline(file, line) for file, line, _ in stack if short)
        on_lines = re.findall(r"\w+", " ".join([owner.name, *lines]))
        if _UNNAMED in text or any(word not in in_files for word in doubtful) or not set(short) <= set(on_lines):
            return False
    return True
