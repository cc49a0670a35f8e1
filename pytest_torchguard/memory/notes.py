"""One note for each cause, with its total, its tests and its rate."""

import collections
from collections.abc import Iterable, Iterator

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
    in_bytes,
)
from pytest_torchguard.policy.settings import Settings

_SHOWN = 5
#: Any allocator keeps about what the largest test needed. So it takes this many times the threshold to get a note.
_ALLOCATOR_FACTOR = 4
_DROP_IT = KIND.advice["host_memory"]
#: For each sort: the subject, what is so of the memory, why that is only a note, and the fix.
_WORDS: dict[Sort, tuple[str, str, str, str]] = {
    "held": ("host_memory", "is still in host memory", MAY_BE_A_CACHE, _DROP_IT),
    "likely": (
        "host_memory",
        "is still in host memory",
        "that holder is only likely: the tests added it as they grew, but it does not tell its size",
        "Drop it, or keep it in a fixture.",
    ),
    "mapped": (
        "mapped_file",
        "is still mapped",
        MAY_BE_A_CACHE,
        "Drop the tensor or array, or keep a copy of it. The file stays mapped for as long as it lives.",
    ),
    "cycle": (
        "cycle",
        "stayed in a reference cycle until a full collection",
        "Python frees it in the end, but runs full collections rarely",
        "Break the cycle when the test is done with it, as by deleting one of its attributes, or call gc.collect() in "
        "a fixture's teardown.",
    ),
    "native": (
        "native",
        "was never freed, and no Python object was found to hold it",
        "native code may keep it for reuse",
        "Look for a missing close() or free() in the native code that this calls. pytest --memray --native shows where "
        "it was allocated.",
    ),
    "free": (
        "allocator",
        "was free, but the allocator kept it",
        "no test is to blame: small objects lie between the freed blocks, so the heap can't shrink",
        "Set MALLOC_MMAP_THRESHOLD_=1048576 before pytest starts, or pass --torchguard-cleanup to give the pages back.",
    ),
    "unknown": (
        "allocator",
        "stayed in RAM, and no Python object was found to hold it",
        "no test is to blame: its allocator does not tell whether it is free",
        "Look for a setting that makes that allocator give pages back, such as ARROW_DEFAULT_MEMORY_POOL=system for "
        "pyarrow, or PYTHONMALLOC=malloc for Python's small objects.",
    ),
}


def to_notes(causes: Iterable[Cause], settings: Settings) -> list[Finding]:
    """Before any rule. The causes may come from several processes."""
    threshold, notes = settings.size_threshold * 2**20, []
    small: dict[Sort, list[Cause]] = collections.defaultdict(list)
    mapped: dict[str, list[Cause]] = collections.defaultdict(list)
    for cause in _added_up(causes):
        if cause.sort == "mapped":
            for part in _by_function(cause):
                mapped[_owner(part.shares).name].append(part)
        elif cause.sort in ("free", "unknown"):
            notes += [_note([cause], settings)] if _size([cause]) > _ALLOCATOR_FACTOR * threshold else []
        else:
            # A test that keeps a lot by itself is a cause of its own, whoever else fills its holder.
            alone = [part for part in _by_function(cause) if max(part.shares.values()) > threshold]
            taken = {owner for part in alone for owner in part.shares}
            rest = cause._replace(shares={owner: size for owner, size in cause.shares.items() if owner not in taken})
            notes += [_note([part], settings) for part in (*alone, rest) if _size([part]) > threshold]
            small[cause.sort] += [rest] if 0 < _size([rest]) <= threshold else []
    notes += [_note(same, settings) for same in small.values() if _size(same) > threshold]
    notes += [_note(same, settings) for same in mapped.values()]
    return sorted(notes, key=lambda note: -note.size)


def _added_up(causes: Iterable[Cause]) -> list[Cause]:
    same: dict[tuple[Sort, str], Cause] = {}
    for cause in causes:
        shares = same.setdefault((cause.sort, cause.key), cause._replace(shares={})).shares
        for owner, size in cause.shares.items():
            shares[owner] = shares.get(owner, 0) + size
    return list(same.values())


def _by_function(cause: Cause) -> Iterator[Cause]:
    shares: dict[str, dict[Owner, int]] = collections.defaultdict(dict)
    for owner, size in cause.shares.items():
        shares[function_key(owner.name)][owner] = size
    return (cause._replace(shares=same) for same in shares.values())


def _size(causes: list[Cause]) -> int:
    return sum(sum(cause.shares.values()) for cause in causes)


def _main_shares(causes: list[Cause]) -> collections.Counter[Owner]:
    """Without the scraps that a shared reading, or a test's own garbage, has put on innocent tests."""
    shares, whole = collections.Counter[Owner](), _size(causes)
    for cause in causes:
        shares.update(cause.shares)
    main, total = collections.Counter[Owner](), 0
    for owner, size in shares.most_common():
        if total < 0.95 * whole or size >= total / len(main) / 4:
            main[owner], total = size, total + size
    return main


def _owner(shares: Iterable[Owner]) -> Owner:
    first, *others = shares
    if not others:
        return first
    function = function_key(first.name)
    return Owner(first.type, function) if all(function_key(each.name) == function for each in others) else SESSION


def _note(causes: list[Cause], settings: Settings) -> Finding:
    """They are all of one sort."""
    main, *others = causes = sorted(causes, key=lambda cause: -_size([cause]))
    (subject, state, reason, fix), size, shares = _WORDS[main.sort], _size(causes), _main_shares(causes)
    owner, summary = SESSION if subject == "allocator" else _owner(shares), f"{in_bytes(size)} {state}"
    details = []
    if main.sort == "mapped":
        files = first_few([cause.key for cause in causes], 2, ", ")
        summary = f"{counted(len(causes), 'file')} {'are' if others else 'is'} still mapped ({files}, {in_bytes(size)})"
    elif len(shares) > 1 and subject != "allocator":
        summary += f" ({counted(len(shares), 'test')}, {in_bytes(size / len(shares))} each)"
    if holders := [f"{cause.holder} ({in_bytes(_size([cause]))})" for cause in others if cause.holder]:
        details.append(("and by", first_few(holders, _SHOWN, "\n")))
    if owner is SESSION and main.sort != "free":
        details.append(("grew in", first_few(_largest_functions(shares), _SHOWN, "\n")))
    if main.sort == "free" and settings.cleanup:
        details.append(("undone", "gave the free pages back after each test"))
    if main.cache:
        fix = f"Call {main.cache}.cache_clear(), give the cache a maxsize, or use a fixture and no cache."
    names = dict.fromkeys(
        name for cause in causes if _size([cause]) >= size / 10 or main.sort == "mapped" for name in cause.names
    )
    names = names or dict.fromkeys(main.names)
    return Finding(
        KIND.name,
        "note",
        owner,
        summary,
        subject,
        resources=tuple(Resource(KIND.name, name) for name in names),
        holder=main.holder or None,
        details=(*details, (ONLY_A_NOTE, reason)),
        fix=fix,
        name_glob="" if main.sort == "mapped" else main.names[0],
        size=size,
    )


def _largest_functions(shares: collections.Counter[Owner]) -> list[str]:
    parts = sorted(_by_function(Cause("held", "", shares, ())), key=lambda part: -_size([part]))
    return [f"{_owner(part.shares).name} ({in_bytes(_size([part]))})" for part in parts]
