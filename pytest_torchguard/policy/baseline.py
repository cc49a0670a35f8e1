"""The baseline file: the findings that a suite has decided to live with."""

import collections
import functools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import Finding, in_bytes
from pytest_torchguard.policy.entries import ANYONE, KEPT_BY, NO_FILE, THROUGH, Entry, named_stack, owner_key
from pytest_torchguard.policy.rules import LONGEST_LINE, BadInput, did_you_mean, quoted
from pytest_torchguard.system.files import write_atomically

FORMAT = 2
_HEADER = re.compile(r"torchguard\s+baseline,?\s+format\s+(\d{1,9})", re.IGNORECASE)
_COLUMNS = "# owner | kind | file | function"
_CONFLICT = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
_COMMENT = re.compile(r"\s#")
#: Enough for several hundred thousand entries.
_MOST_BYTES = 32 << 20

#: A file's last name, a function and a cache's slot.
_Place = tuple[str, str, str]
_ANYWHERE = "", "", ""


@dataclass
class Baseline:
    #: Each entry, with the comment lines above it and the comment after it.
    entries: dict[Entry, tuple[tuple[str, ...], str]] = field(default_factory=dict)
    opening: tuple[str, ...] = (_COLUMNS,)
    closing: tuple[str, ...] = ()
    newline: str = "\n"

    def accepts(self, finding: Finding) -> bool:
        entries = self.matching(finding)
        if any(not entry.is_for_cache for entry in entries):
            return True
        slots = finding.cache_slots
        return bool(slots) and all(any(entry.has_slot(slot) for entry in entries) for slot in slots)

    def matching(self, finding: Finding) -> list[Entry]:
        """The entries that the finding shows to be still needed."""
        names = ANYONE, _last_name(owner_key(finding.owner))
        keys = ((finding.kind, name, place) for name in names for place in _places_of(finding))
        entries = dict.fromkeys(entry for key in keys for entry in self._index.get(key, ()))
        return [entry for entry in entries if entry.has_owner(finding.owner) and _covers(entry, finding)]

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str, _Place], list[Entry]]:
        """So that a finding is compared with a few entries, however many there are."""
        index = collections.defaultdict(list)
        for entry in self.entries:
            place = _last_name(entry.file), entry.function
            # A cache's entry is looked up by its slot, or by its place alone if the finding's slots are not known.
            for detail in (entry.detail, KEPT_BY) if entry.is_for_cache else ("",):
                index[entry.kind, _last_name(entry.owner), (*place, detail)].append(entry)
            if entry.owner != ANYONE:
                index[entry.kind, _last_name(entry.owner), _ANYWHERE].append(entry)
        return index

    def update(self, add: Iterable[Entry], remove: Iterable[Entry]) -> None:
        """The comments of a removed entry move to the next one."""
        removed = set(remove)
        kept: dict[Entry, tuple[tuple[str, ...], str]] = {}
        orphaned: list[str] = []
        for entry, (above, after) in self.entries.items():
            if entry in removed:
                orphaned += (*above, after) if after else above
            else:
                kept[entry], orphaned = ((*orphaned, *above), after), []
        self.entries = {**dict.fromkeys(add, ((), "")), **kept}
        self.closing = (*orphaned, *self.closing)
        vars(self).pop("_index", None)

    def write(self, path: Path) -> None:
        lines = [*self.opening, f"torchguard baseline, format {FORMAT}"]
        for entry, (above, after) in sorted(self.entries.items()):
            lines += [*above, f"{entry}  {after}".rstrip()]
        write_atomically(path, self.newline.join([*lines, *self.closing, ""]))


def _last_name(owner: str) -> str:
    """Without the folder, which differs between an installed package and its source."""
    return owner.rpartition("/")[2]


def _places_of(finding: Finding) -> Iterator[_Place]:
    """Each place that an entry for this finding could name."""
    if finding.origin is None:
        yield _ANYWHERE
    yield from (
        (_last_name(slot.frame.file), slot.frame.function, KEPT_BY + slot.name) for slot in finding.cache_slots if slot
    )
    for file, function in (NO_FILE, finding.subject), *((frame.file, frame.function) for frame in named_stack(finding)):
        yield _last_name(file), function, ""
        if not finding.cache_slots:
            yield _last_name(file), function, KEPT_BY


def _covers(entry: Entry, finding: Finding) -> bool:
    if entry.is_for_cache and finding.cache_slots:
        return any(map(entry.has_slot, finding.cache_slots))
    return entry.has_place_of(finding)


def read_baseline(path: Path) -> Baseline:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: can't read the baseline: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise BadInput(f"{path}: a baseline can't be larger than {in_bytes(_MOST_BYTES)}. Is this the right file?")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a BOM
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: the baseline is not UTF-8 text. Save it as UTF-8.") from None
    return parse_baseline(text, str(path))


def parse_baseline(text: str, name: str) -> Baseline:
    """Format 1 is format 2 without the fifth column, so both give the same entries."""
    baseline = Baseline(newline="\r\n" if "\r\n" in text else "\n")
    entries: dict[Entry, tuple[list[str], dict[str, None]]] = {}
    comments: list[str] = []
    versioned = False
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        line, after = line.strip(), ""
        if not line:
            continue
        if len(line) > LONGEST_LINE:
            raise BadInput(f"{name}:{number}: a line of the baseline can't have more than {LONGEST_LINE:,} characters.")
        if line[0] == "#":
            comments.append(line)
            continue
        if "#" in line and (comment := _COMMENT.search(line)):
            line, after = line[: comment.start()].rstrip(), line[comment.end() - 1 :]
        if line.startswith(_CONFLICT):
            raise BadInput(f"{name}:{number}: the baseline has a merge conflict. Keep the lines of both sides.")
        parts = [part.strip() for part in line.split("|")]
        if len(parts) == 1 and (header := _HEADER.fullmatch(line)):
            if not 1 <= int(header[1]) <= FORMAT:
                raise BadInput(f"{name}:{number}: format {header[1]} needs a newer pytest-torchguard.")
            if not versioned:  # a later one is where two files were joined
                baseline.opening, comments, versioned = (*comments, *filter(None, [after])), [], True
            continue
        if not versioned:
            raise BadInput(f"{name}:{number}: a baseline begins with 'torchguard baseline, format {FORMAT}'.")
        entry = _parse_entry(parts, line, f"{name}:{number}")
        all_above, all_after = entries.setdefault(entry, ([], {}))  # a merge may have doubled it
        all_above += comments
        all_after[after], comments = None, []
    for entry, (all_above, all_after) in entries.items():
        baseline.entries[entry] = tuple(all_above), " ".join(filter(None, all_after))
    baseline.closing = tuple(comments)
    return baseline


def _parse_entry(parts: list[str], line: str, place: str) -> Entry:
    if len(parts) not in (4, 5) or not all(parts):
        raise BadInput(f"{place}: expected 'owner | kind | file | function', not {quoted(line)}.")
    entry = Entry(*map(unquote, parts))._replace(kind=parts[1].lower())
    if entry.kind not in KINDS:
        raise BadInput(f"{place}: {quoted(entry.kind)} is not a kind. {did_you_mean(entry.kind, KINDS)}")
    if entry.detail and not entry.detail.startswith((KEPT_BY, THROUGH)):
        raise BadInput(f"{place}: a fifth column begins with 'kept by' or 'through', and a comment with '#'.")
    return entry._replace(detail=masked(entry.detail))  # as in a finding, so that an older entry still matches
