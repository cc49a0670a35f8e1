"""One line of a baseline: which entries a finding gets, and which findings an entry matches."""

import re
from pathlib import PurePath, PureWindowsPath
from typing import NamedTuple
from urllib.parse import quote

from pytest_torchguard.model import CacheSlot, Finding, Frame, Owner

ANYONE = "*"
NO_FILE = "-"
#: The two words with which a fifth column can begin.
KEPT_BY, THROUGH = "kept by ", "through "
_INSTALLED, _OUTSIDE = "site-packages/", ".../"
_PLATFORM = ("<", "stdlib/", "site-packages/torch/", "site-packages/_pytest/")
_NEEDS_ESCAPE = re.compile(r"[%|#\x00-\x1f]|^(\s|[<=>](?=[<=>]))|\s$")


class Entry(NamedTuple):
    owner: str
    kind: str
    file: str
    function: str
    #: "kept by SLOT" for a cache, or "through PACKAGE" if an installed package made the resource.
    detail: str = ""

    def __str__(self) -> str:
        return " | ".join(_NEEDS_ESCAPE.sub(lambda found: quote(found[0], safe=""), part) for part in self if part)

    @property
    def is_for_cache(self) -> bool:
        return self.detail.startswith(KEPT_BY)

    @property
    def in_project(self) -> bool:
        return not self.file.startswith((NO_FILE, _INSTALLED, _OUTSIDE, *_PLATFORM))

    def has_owner(self, owner: Owner) -> bool:
        file, _, name = self.owner.partition("::")
        its_file, _, its_name = owner_key(owner).partition("::")
        return self.owner == ANYONE or (name == its_name and _same_file(file, its_file))

    def has_place_of(self, finding: Finding) -> bool:
        """Whether the finding was made where this entry says."""
        if finding.origin is None and finding.subject in ("device_memory", "context") and self.owner != ANYONE:
            return True  # not every torch and allocator gives these an origin, as the entry's may have done
        if finding.origin is None or finding.kind == "exit":
            return self.file == NO_FILE and finding.subject == self.function
        inner, (origin, *outer) = _split_at_origin(finding)
        if self._is_at(origin):
            return True
        if self.is_for_cache:
            return any(map(self._is_at, inner + outer))
        # The origin is the innermost frame of the project. It moves inward when a package runs from its source folder,
        package = self.detail.removeprefix(THROUGH)
        if package in PurePath(origin.file).with_suffix("").parts and any(map(self._is_at, outer)):
            return True
        # and outward when the package is installed. An entry for anyone may also name a library's function.
        return (self.in_project or self.owner == ANYONE) and any(map(self._is_at, inner))

    def has_slot(self, slot: CacheSlot | None) -> bool:
        return slot is not None and self.detail == KEPT_BY + slot.name and self._is_at(slot.frame)

    def _is_at(self, frame: Frame) -> bool:
        return self.function == frame.function and _same_file(self.file, frame.file)


def owner_key(owner: Owner) -> str:
    """An owner's name without its parameter ids, and without the group that xdist may append."""
    file, separator, name = owner.name.partition("::")
    return file + separator + name.partition("[")[0].partition("@")[0]


def owner_entry(finding: Finding) -> Entry:
    owner = owner_key(finding.owner)
    if finding.origin is None or finding.kind == "exit":
        return Entry(owner, finding.kind, NO_FILE, finding.subject)
    inner, (origin, *_) = _split_at_origin(finding)
    libraries = [frame.file for frame in inner if not frame.file.startswith(_PLATFORM)]
    detail = THROUGH + _package(libraries[-1]) if libraries and not origin.file.startswith(_INSTALLED) else ""
    return Entry(owner, finding.kind, _portable(origin.file), origin.function, detail)


def cache_entries(finding: Finding) -> list[Entry]:
    return [
        Entry(ANYONE, finding.kind, _portable(slot.frame.file), slot.frame.function, KEPT_BY + slot.name)
        for slot in finding.cache_slots
        if slot and slot.repeatable
    ]


def _stack(finding: Finding) -> tuple[Frame, ...]:
    return finding.stack if finding.origin is None or finding.origin in finding.stack else (finding.origin,)


def named_stack(finding: Finding) -> list[Frame]:
    """Python 3.12 gives a comprehension no frame, so name the function around it on every version."""
    stack = _stack(finding)
    return [
        frame._replace(function=next((f.function for f in stack[index:] if not f.function.endswith("comp>")), "<comp>"))
        for index, frame in enumerate(stack)
    ]


def _split_at_origin(finding: Finding) -> tuple[list[Frame], list[Frame]]:
    """The frames that the origin called, and the origin with its callers."""
    named, at = named_stack(finding), _stack(finding).index(finding.origin)
    return named[:at], named[at:]


def _package(file: str) -> str:
    """Of a file outside the project that is not installed, only the module's own name is known."""
    return PurePath(file.split("/")[1] if file.startswith(_INSTALLED) else file).stem


def _is_absolute(file: str) -> bool:
    """On any system, because the baseline may have been written on another."""
    return bool(PureWindowsPath(file).root)


def _portable(file: str) -> str:
    """Outside the project, only the end of a path is the same on another machine."""
    return _OUTSIDE + PurePath(file).name if _is_absolute(file) else file


def _same_file(recorded: str, seen: str) -> bool:
    """`src/shards/io.py` is the same file as `site-packages/shards/io.py`, and as `/elsewhere/shards/io.py`."""
    if recorded == seen:
        return True
    if any(file.startswith(_OUTSIDE) or _is_absolute(file) for file in (recorded, seen)):
        return PurePath(recorded).name == PurePath(seen).name and not seen.startswith(_PLATFORM)
    installed, source = (recorded, seen) if recorded.startswith(_INSTALLED) else (seen, recorded)
    if not installed.startswith(_INSTALLED) or source.startswith((_INSTALLED, *_PLATFORM)):
        return False
    return f"/{source}".endswith(f"/{installed.removeprefix(_INSTALLED)}")
