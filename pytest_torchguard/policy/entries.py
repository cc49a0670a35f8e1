"""One line of a baseline: which entry a finding gets, and which findings an entry matches."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import quote

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import CacheSlot, Count, Finding, Frame, Owner, case_key, function_key
from pytest_torchguard.system.source_files import IN_PACKAGES, OF_PLATFORM, is_in_project, portable, same_file

ANYONE = "*"
NO_FILE = "-"
#: The two words with which the last column can begin.
KEPT_BY, THROUGH = "kept by ", "through "
WARNING = " (warning)"
#: Both accept any amount. An update replaces the first by a number, and leaves the user's `*` as it is.
UNCOUNTED, ANY_COUNT = sys.maxsize, sys.maxsize - 1
_NEEDS_ESCAPE = re.compile(r"[%|#\x00-\x1f]|^(\s|[<=>](?=[<=>]))|\s$|\((?=(?i:warnings?)\)$)")


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: quote(found[0], safe=""), text)


class Entry(NamedTuple):
    owner: str
    kind: str
    file: str
    function: str
    #: "kept by SLOT" for a cache, or "through PACKAGE" if an installed package made the resource.
    detail: str = ""
    #: Empty for any subject.
    subject: str = ""
    #: If set, it accepts no failure.
    only_warns: bool = False
    #: Its count: the most that one check may find.
    most: int = UNCOUNTED

    def __str__(self) -> str:
        amount = f"{'*' if self.most == ANY_COUNT else self.most} {_escaped(self.subject)}".rstrip()
        amount = "" if self.most == UNCOUNTED else amount + WARNING * self.only_warns
        return " | ".join(filter(None, [*map(_escaped, self[:4]), amount, _escaped(self.detail)]))

    @property
    def key(self) -> "Entry":
        """Two entries that differ only by their counts are one."""
        return self._replace(most=UNCOUNTED)

    @property
    def is_for_cache(self) -> bool:
        return self.detail.startswith(KEPT_BY)

    def has_function_of(self, owner: Owner) -> bool:
        """Whether it is for that test or fixture, though perhaps for another of its cases."""
        file, _, name = function_key(self.owner).partition("::")
        its_file, _, its_name = function_key(owner.name).partition("::")
        return self.owner == ANYONE or (name == its_name and same_file(file, its_file))

    def has_owner(self, owner: Owner) -> bool:
        case = self.owner.partition("::")[2]
        return self.has_function_of(owner) and ("[" not in case or case == case_key(owner.name).partition("::")[2])

    def has_sort_of(self, item: "Item") -> bool:
        """Whether the item is no worse than what this entry names."""
        return (not self.subject or self.subject in item.subjects) and item.count.only_warns >= self.only_warns

    def has_place_of(self, item: "Item") -> bool:
        """Whether it was made, or is kept, where this entry says."""
        finding = item.finding
        if self.is_for_cache:
            return self._has_slot_of(item)
        if finding.origin is None and finding.subject in ("device_memory", "context") and self.owner != ANYONE:
            return True  # not every torch and allocator gives these an origin, as the entry's may have done
        if finding.origin is None or finding.kind == "exit":
            return self.file == NO_FILE and self.function in item.subjects
        inner, (origin, *outer) = _split_at_origin(finding)
        if self._is_at(origin):
            return True
        # The origin is the innermost frame of the project. It moves inward when a package runs from its source folder,
        package = self.detail.removeprefix(THROUGH)
        if package in PurePath(origin.file).with_suffix("").parts and any(map(self._is_at, outer)):
            return True
        # and outward when the package is installed. An entry for anyone may also name a library's function.
        return (is_in_project(self.file) or self.owner == ANYONE) and any(map(self._is_at, inner))

    def _has_slot_of(self, item: "Item") -> bool:
        slot = item.count.slot
        if slot is None or slot.sort == "refilled" or self.detail.removeprefix(KEPT_BY) not in slot.starts:
            return False
        # Any function of the file may be the first to use its cache.
        return same_file(self.file, slot.frame.file) or any(map(self._is_at, named_stack(item.finding)))

    def _is_at(self, frame: Frame) -> bool:
        return self.function == frame.function and same_file(self.file, frame.file)


@dataclass(frozen=True, eq=False)
class Item:
    """As much of a finding as goes under one entry. That is nearly always the whole."""

    finding: Finding
    count: Count

    @property
    def sort(self) -> tuple[str, bool]:
        return self.finding.subject, self.count.only_warns

    @property
    def subjects(self) -> list[str]:
        """Those whose entries accept it."""
        subject = self.finding.subject
        return [subject, *filter(None, [KINDS[self.finding.kind].worse_subjects.get(subject)])]

    @property
    def cache(self) -> CacheSlot | None:
        slot = self.count.slot
        return slot if slot and slot.sort == "cache" else None

    def entry(self) -> Entry:
        """The narrowest for it, without a count."""
        if slot := self.cache:
            place = portable(slot.frame.file), slot.frame.function, KEPT_BY + slot.name
            return Entry(ANYONE, self.finding.kind, *place, *self.sort)
        return self.owners_entry()._replace(owner=case_key(self.finding.owner.name))

    def owners_entry(self) -> Entry:
        """That for all cases of its owner, without a count."""
        finding, place = self.finding, (NO_FILE, self.finding.subject, "")
        if finding.origin and finding.kind != "exit":
            inner, (origin, *_) = _split_at_origin(finding)
            libraries = [frame.file for frame in inner if not frame.file.startswith(OF_PLATFORM)]
            detail = THROUGH + _package(libraries[-1]) if libraries and not origin.file.startswith(IN_PACKAGES) else ""
            place = portable(origin.file), origin.function, detail
        return Entry(function_key(finding.owner.name), finding.kind, *place, *self.sort)


def items_of(findings: Iterable[Finding]) -> list[Item]:
    return [Item(finding, count) for finding in findings for count in finding.counts]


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
    return PurePath(file.split("/")[1] if file.startswith(IN_PACKAGES) else file).stem
