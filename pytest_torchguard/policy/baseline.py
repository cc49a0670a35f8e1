"""The baseline file: the findings that a suite has decided to live with."""

import collections
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import function_key, grouped, in_bytes
from pytest_torchguard.policy.entries import (
    ANY_COUNT,
    ANYONE,
    KEPT_BY,
    NO_FILE,
    THROUGH,
    Entry,
    Item,
    named_stack,
)
from pytest_torchguard.policy.rules import LONGEST_LINE, BadInput, did_you_mean, quoted
from pytest_torchguard.system.files import write_atomically

FORMAT = 3
_HEADER = re.compile(r"torchguard\s+baseline,?\s+format\s+(\d{1,9})", re.IGNORECASE)
_COLUMNS = "owner | kind | file | function | count and subject"
_AMOUNT = re.compile(r"(\*|[0-9]{1,15})(?:\s+(.+?))??(\s*\(warnings?\))?", re.IGNORECASE)
_CONFLICT = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
_COMMENT = re.compile(r"\s#")
_OF_REMOVED = "# These comments were for entries that an update has removed:"
#: Enough for several hundred thousand entries.
_MOST_BYTES = 32 << 20

#: A file's last name and a function.
_Place = tuple[str, str]
_ANYWHERE = "", ""
#: The comment lines above an entry, and the comment after it.
_Comments = tuple[tuple[str, ...], str]


@dataclass
class Baseline:
    entries: dict[Entry, _Comments] = field(default_factory=dict)
    opening: tuple[str, ...] = (f"# {_COLUMNS}",)
    closing: tuple[str, ...] = ()
    newline: str = "\n"

    def accepting(self, item: Item) -> list[Entry]:
        """The entries that accept the item, as far as their counts go."""
        return [entry for entry in self.needed_by(item) if entry.has_owner(item.finding.owner)]

    def needed_by(self, item: Item) -> list[Entry]:
        """Those too for a test that would have filled the item's cache, had it come first."""
        entries = (entry for entry in self._near(item) if entry.has_place_of(item) and entry.has_sort_of(item))
        return [entry for entry in entries if entry.is_for_cache or entry.has_owner(item.finding.owner)]

    def similar(self, item: Item) -> list[Entry]:
        """The entries that a user may have expected to accept it."""
        owner = item.finding.owner
        near = self._near(item)
        similar = (
            each for each in near if each.is_for_cache or (each.has_place_of(item) and each.has_function_of(owner))
        )
        return sorted(similar, key=lambda entry: (not entry.has_owner(owner), entry))

    def _near(self, item: Item) -> Iterable[Entry]:
        finding, slot = item.finding, item.count.slot
        keys = [(owner, place) for owner in (ANYONE, _short_owner(finding.owner.name)) for place in _places_of(item)]
        keys += [(KEPT_BY + start, _ANYWHERE) for start in (slot.starts if slot else ())]
        return dict.fromkeys(entry for key in keys for entry in self._index.get((finding.kind, *key), ()))

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str, _Place], list[Entry]]:
        """So that a finding is compared with a few entries, however many there are."""
        index = collections.defaultdict(list)
        for entry in self.entries:
            if entry.is_for_cache:
                index[entry.kind, entry.detail, _ANYWHERE].append(entry)
                continue
            index[entry.kind, _short_owner(entry.owner), (_last_name(entry.file), entry.function)].append(entry)
            if entry.owner != ANYONE:
                index[entry.kind, _short_owner(entry.owner), _ANYWHERE].append(entry)
        return index

    def update(self, add: Iterable[Entry], remove: Iterable[Entry], successors: Mapping[Entry, Entry] = {}) -> None:
        """The comments of a removed entry move to its successor, or else to the end of the file."""
        gone = set(remove) - successors.keys()
        kept = [(successors.get(entry, entry), text) for entry, text in self.entries.items() if entry not in gone]
        of_gone = (comments for entry, comments in self.entries.items() if entry in gone)
        if left := [line for above, after in of_gone for line in (*above, after) if line]:
            self.closing += tuple(left if _OF_REMOVED in self.closing else [_OF_REMOVED, *left])
        self.entries = _combined([*kept, *((entry, ((), "")) for entry in add)])
        vars(self).pop("_index", None)

    def write(self, path: Path) -> None:
        lines = [*self.opening, f"torchguard baseline, format {FORMAT}"]
        for entry, (above, after) in sorted(self.entries.items()):
            lines += [*above, f"{entry}  {after}".rstrip()]
        write_atomically(path, self.newline.join([*lines, *self.closing, ""]))


def _combined(lines: Iterable[tuple[Entry, _Comments]]) -> dict[Entry, _Comments]:
    """A merge may have doubled an entry. It then has the higher count, and the comments of both."""
    return {
        max(entry for entry, _ in same): (
            tuple(line for _, (above, _) in same for line in above),
            " ".join(dict.fromkeys(after for _, (_, after) in same if after)),
        )
        for same in grouped(lines, lambda line: line[0].key).values()
    }


def _last_name(file: str) -> str:
    """Without the folder, which differs between an installed package and its source."""
    return file.rpartition("/")[2]


def _short_owner(owner: str) -> str:
    return _last_name(function_key(owner))


def _places_of(item: Item) -> Iterator[_Place]:
    """Each place that an entry for this item could name."""
    if item.finding.origin is None:
        yield _ANYWHERE
    yield from ((NO_FILE, subject) for subject in item.subjects)
    yield from ((_last_name(frame.file), frame.function) for frame in named_stack(item.finding))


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
    baseline = Baseline(newline="\r\n" if "\r\n" in text else "\n")
    entries: list[tuple[Entry, _Comments]] = []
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
        entries.append((_parse_entry(parts, line, f"{name}:{number}"), (tuple(comments), after)))
        comments = []
    baseline.entries, baseline.closing = _combined(entries), tuple(comments)
    return baseline


def _parse_entry(parts: list[str], line: str, place: str) -> Entry:
    """This is also the migration: an entry of format 1 or 2 is one without a count, which accepts any amount."""
    detail = parts.pop() if len(parts) > 4 and parts[-1].startswith((KEPT_BY, THROUGH)) else ""
    if len(parts) not in (4, 5) or not all(parts):
        raise BadInput(f"{place}: expected '{_COLUMNS}', not {quoted(line)}.")
    owner, _, file, function = map(unquote, parts[:4])
    # Masked as in a finding, so that an entry which has a secret still matches.
    entry = Entry(owner, parts[1].lower(), file, function, masked(unquote(detail)))
    if entry.kind not in KINDS:
        raise BadInput(f"{place}: {quoted(entry.kind)} is not a kind. {did_you_mean(entry.kind, KINDS)}")
    if len(parts) == 4:
        return entry
    if not (amount := _AMOUNT.fullmatch(parts[4])):
        expected = "a count such as '2 file' or '* file', or begins with 'kept by' or 'through'"
        raise BadInput(f"{place}: a fifth column is {expected}, not {quoted(parts[4])}. A comment begins with '#'.")
    count = ANY_COUNT if amount[1] == "*" else int(amount[1])
    return entry._replace(subject=unquote(amount[2] or ""), only_warns=bool(amount[3]), most=count)
