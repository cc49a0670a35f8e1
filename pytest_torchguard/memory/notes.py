"""One note for each cause, with its total, its tests and its rate."""

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from pytest_torchguard.kinds.memory import KIND, MAY_BE_A_CACHE
from pytest_torchguard.memory.causes import Cause, Sort
from pytest_torchguard.model import (
    ONLY_A_NOTE,
    SESSION,
    Finding,
    Owner,
    Resource,
    counted,
    first_few,
    function_key,
    grouped,
    in_bytes,
)
from pytest_torchguard.policy.settings import Settings

_SHOWN = 5
#: Any allocator keeps about what the largest test needed. So it takes this many times the threshold to get a note.
_ALLOCATOR_FACTOR = 4
_ALLOCATOR = "allocator"
_DROP_IT = "Drop it, or keep it in a fixture."
#: In bytes. A tensor of just the threshold's size gets no note for the objects that hold its data.
_AROUND_THE_DATA = 8 << 10

T = TypeVar("T")


class _Words(NamedTuple):
    subject: str
    state: str
    #: Why it is only a note.
    reason: str
    fix: str


_WORDS: dict[Sort, _Words] = {
    "held": _Words("host_memory", "is still in host memory", MAY_BE_A_CACHE, _DROP_IT),
    "likely": _Words(
        "host_memory",
        "is still in host memory",
        "that holder is only likely: the tests added it as they grew, but it does not tell its size",
        _DROP_IT,
    ),
    "mapped": _Words(
        "mapped_file",
        "is still mapped",
        MAY_BE_A_CACHE,
        "Drop the tensor or array, or keep a copy of it. The file stays mapped for as long as it lives.",
    ),
    "cycle": _Words(
        "cycle",
        "stayed in a reference cycle until a full collection",
        "Python frees it in the end, but runs full collections rarely",
        "Break the cycle when the test is done with it, as by deleting one of its attributes, or call gc.collect() in "
        "a fixture's teardown.",
    ),
    "native": _Words(
        "native",
        "was never freed, and no Python object was found to hold it",
        "native code may keep it for reuse",
        "Look for a missing close() or free() in the native code that this calls. pytest --memray --native shows where "
        "it was allocated.",
    ),
    "free": _Words(
        _ALLOCATOR,
        "was free, but the allocator kept it",
        "no test is to blame: the heap can't shrink past small objects that are in use",
        "Set MALLOC_MMAP_THRESHOLD_=1048576 before pytest starts, so that each block of 1 MiB or more goes back when "
        "it is freed. --torchguard-cleanup gives back smaller ones too.",
    ),
    "unknown": _Words(
        _ALLOCATOR,
        "stayed in RAM, and no Python object was found to hold it",
        "no test is to blame: its allocator does not tell whether it is free",
        "Look for a setting that makes that allocator give pages back, such as ARROW_DEFAULT_MEMORY_POOL=system for "
        "pyarrow, or PYTHONMALLOC=malloc for Python's small objects.",
    ),
}


def to_notes(causes: Iterable[Cause], settings: Settings) -> list[Finding]:
    """Before any rule. The causes may come from several processes."""
    threshold = settings.size_threshold * 2**20 + _AROUND_THE_DATA
    groups: dict[tuple[Sort, str, str], list[Cause]] = collections.defaultdict(list)
    for cause in _added_up(causes):
        # A test that keeps a lot by itself gets a note of its own, whoever else fills its holder.
        is_alone = max(cause.shares.values()) > threshold and _WORDS[cause.sort].subject != _ALLOCATOR
        key = "" if cause.sort == "mapped" else cause.key
        groups[cause.sort, key, cause.function if is_alone or cause.sort == "mapped" else ""].append(cause)
    small: dict[Sort, list[Cause]] = collections.defaultdict(list)
    for group, same in list(groups.items()):
        if same[0].sort != "mapped" and _size(same) <= threshold:
            small[same[0].sort] += groups.pop(group)

    def is_enough(same: list[Cause]) -> bool:
        factor = _ALLOCATOR_FACTOR if _WORDS[same[0].sort].subject == _ALLOCATOR else 1
        return same[0].sort == "mapped" or _size(same) > factor * threshold

    large = sorted(filter(is_enough, [*groups.values(), *small.values()]), key=_size, reverse=True)
    return [_note(same, settings) for same in large]


def _added_up(causes: Iterable[Cause]) -> list[Cause]:
    same: dict[object, Cause] = {}
    for cause in sorted(causes, key=lambda cause: -cause.size):
        shares = same.setdefault((cause.sort, cause.key, cause.function), cause._replace(shares={})).shares
        for owner, size in cause.shares.items():
            shares[owner] = shares.get(owner, 0) + size
    return list(same.values())


def _size(causes: Iterable[Cause]) -> int:
    return sum(cause.size for cause in causes)


def _without_scraps(sizes: collections.Counter[T]) -> list[T]:
    """The largest first. A shared reading, or a test's own garbage, puts a little on innocent tests."""
    main, total, whole = list[T](), 0, sizes.total()
    for key, size in sizes.most_common():
        if total < 0.95 * whole or size >= total / len(main) / 4:
            main.append(key)
            total += size
    return main


def _owners(causes: list[Cause]) -> list[Owner]:
    sizes = collections.Counter[Owner]()
    for cause in causes:
        sizes.update(cause.shares)
    return _without_scraps(sizes)


def _as_one(owners: list[Owner]) -> Owner:
    first, function = owners[0], function_key(owners[0].name)
    if any(function_key(each.name) != function for each in owners):
        return SESSION
    return Owner(first.type, function) if owners[1:] else first


def _by(field: Callable[[Cause], str], causes: list[Cause]) -> list[list[Cause]]:
    """The largest first."""
    groups = grouped(sorted(causes, key=lambda cause: -cause.size), field)
    return sorted(groups.values(), key=_size, reverse=True)


def _fix(cause: Cause) -> str:
    if cause.cache:
        return f"Call {cause.cache}.cache_clear(), give it a low maxsize, or use a fixture and no cache."
    return KIND.advice["host_memory"] if cause.names[:1] == ("tensor",) else _WORDS[cause.sort].fix


def _note(causes: list[Cause], settings: Settings) -> Finding:
    """They are all of one sort."""
    by_holder = _by(lambda cause: cause.key, causes)
    main, size, owners = by_holder[0][0], _size(causes), _owners(causes)
    words = _WORDS[main.sort]
    owner, summary = SESSION if words.subject == _ALLOCATOR else _as_one(owners), f"{in_bytes(size)} {words.state}"
    if main.sort == "mapped":
        files = [same[0].key for same in by_holder]
        summary = f"{counted(len(files), 'file')} {'are' if files[1:] else 'is'} still mapped"
        summary += f" ({first_few(files, 2, ', ')}, {in_bytes(size)})"
    elif owners[1:] and words.subject != _ALLOCATOR:
        summary += f" ({counted(len(owners), 'test')}, {in_bytes(size / len(owners))} each)"
    others = [f"{same[0].holder} ({in_bytes(_size(same))})" for same in by_holder[1:] if same[0].holder]
    by_function = _by(lambda cause: cause.function, causes) if owner is SESSION and main.function else []
    tests = [f"{_as_one(_owners(same)).name} ({in_bytes(_size(same))})" for same in by_function]
    details = {
        "and by": first_few(others, _SHOWN, "\n"),
        "grew in": first_few(tests, _SHOWN, "\n"),
        "undone": "gave the free pages back after each test" if main.sort == "free" and settings.cleanup else "",
        "not checked": "what holds it after the last search: the process was killed" if main.is_unconfirmed else "",
        ONLY_A_NOTE: words.reason,
    }
    names = collections.Counter[str]()
    for cause in causes:
        names.update(dict.fromkeys(cause.names, cause.size))
    shown = list(names) if main.sort == "mapped" else _without_scraps(names)
    return Finding(
        KIND.name,
        "note",
        owner,
        summary,
        words.subject,
        resources=tuple(Resource(KIND.name, name) for name in shown),
        holder=main.holder or None,
        details=tuple(row for row in details.items() if row[1]),
        fix=_fix(main),
        name_glob="" if main.sort == "mapped" else shown[0],
        size=size,
    )
