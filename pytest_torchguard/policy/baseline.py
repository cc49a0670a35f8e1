"""The baseline file: the findings that a suite has decided to live with."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import quote, unquote

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Finding, Frame, Owner
from pytest_torchguard.policy.rules import BadInput, did_you_mean
from pytest_torchguard.system.files import write_atomically

FORMAT = 1
ANYONE = "*"
NO_FILE = "-"
_HEADER = re.compile(r"torchguard\s+baseline,?\s+format\s+(\d+)", re.IGNORECASE)
_COLUMNS = "# owner | kind | file | function"
_CONFLICT = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
_NEEDS_ESCAPE = re.compile(r"[%|#\x00-\x1f]|^(\s|[<=>](?=[<=>]))|\s$")
_COMMENT = re.compile(r"\s+#")


class Entry(NamedTuple):
    owner: str
    kind: str
    file: str
    function: str

    def __str__(self) -> str:
        return " | ".join(_NEEDS_ESCAPE.sub(lambda found: quote(found[0], safe=""), part) for part in self)


def owner_key(owner: Owner) -> str:
    """An owner's name without its parameter ids, and without the group that xdist may append."""
    file, separator, name = owner.name.partition("::")
    return file + separator + name.partition("[")[0].partition("@")[0]


def _entry(owner: str, finding: Finding, frame: Frame | None) -> Entry:
    if frame is None or finding.kind == "exit":
        return Entry(owner, finding.kind, NO_FILE, finding.subject)
    file = frame.file
    if PurePath(file).is_absolute():  # outside the project: only the end is the same on another machine
        file = f".../{PurePath(file).name}"
    # Python 3.12 gives a comprehension no frame, so name the function around it on every version.
    outward = finding.stack[finding.stack.index(frame) :] if frame in finding.stack else (frame,)
    function = next((f.function for f in outward if not f.function.endswith("comp>")), frame.function)
    return Entry(owner, finding.kind, file, function)


def entry_for(finding: Finding) -> Entry:
    if finding.filled_at:
        return _entry(ANYONE, finding, finding.filled_at)
    return _entry(owner_key(finding.owner), finding, finding.origin)


@dataclass
class Baseline:
    #: Each entry, with the comment lines above it and the comment after it.
    entries: dict[Entry, tuple[tuple[str, ...], str]] = field(default_factory=dict)
    opening: tuple[str, ...] = (_COLUMNS,)
    closing: tuple[str, ...] = ()
    newline: str = "\n"

    def matching(self, finding: Finding) -> list[Entry]:
        if not self.entries:
            return []
        candidates = [_entry(owner, finding, finding.origin) for owner in (owner_key(finding.owner), ANYONE)]
        # A library's cache is filled at the same place, whichever test's line called it.
        inner = finding.stack[: finding.stack.index(finding.origin)] if finding.origin in finding.stack else ()
        candidates += [_entry(ANYONE, finding, frame) for frame in inner]
        return [entry for entry in candidates if entry in self.entries]

    def update(self, add: Iterable[Entry], remove: Iterable[Entry]) -> None:
        """The comments of a removed entry move to the next one."""
        removed = set(remove)
        kept: dict[Entry, tuple[tuple[str, ...], str]] = {}
        orphaned: tuple[str, ...] = ()
        for entry, (above, after) in self.entries.items():
            if entry in removed:
                orphaned += (*above, after) if after else above
            else:
                kept[entry], orphaned = ((*orphaned, *above), after), ()
        self.entries = {**dict.fromkeys(add, ((), "")), **kept}
        self.closing = (*orphaned, *self.closing)

    def write(self, path: Path) -> None:
        lines = [*self.opening, f"torchguard baseline, format {FORMAT}"]
        for entry, (above, after) in sorted(self.entries.items()):
            lines += [*above, f"{entry}  {after}".rstrip()]
        write_atomically(path, self.newline.join([*lines, *self.closing, ""]))


def read_baseline(path: Path) -> Baseline:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: can't read the baseline: {error.strerror}") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: the baseline is not UTF-8 text. Save it as UTF-8.") from None
    return parse_baseline(text, str(path))


def parse_baseline(text: str, name: str) -> Baseline:
    baseline = Baseline(newline="\r\n" if "\r\n" in text else "\n")
    entries = baseline.entries
    comments: list[str] = []
    versioned = False
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        line, after = line.strip(), ""
        if not line:
            continue
        if line[0] == "#":
            comments.append(line)
            continue
        if "#" in line and (comment := _COMMENT.search(line)):
            line, after = line[: comment.start()], line[comment.end() - 1 :]
        if line.startswith(_CONFLICT):
            raise BadInput(f"{name}:{number}: the baseline has a merge conflict. Keep the lines of both sides.")
        parts = [part.strip() for part in line.split("|")]
        if len(parts) == 1 and (header := _HEADER.fullmatch(line)):
            if int(header[1]) != FORMAT:
                raise BadInput(f"{name}:{number}: format {header[1]} needs a newer pytest-torchguard.")
            if not versioned:  # a later one is where two files were joined
                baseline.opening, comments, versioned = (*comments, *filter(None, [after])), [], True
            continue
        if not versioned:
            raise BadInput(f"{name}:{number}: a baseline begins with 'torchguard baseline, format {FORMAT}'.")
        if len(parts) != 4 or not all(parts):
            raise BadInput(f"{name}:{number}: expected 'owner | kind | file | function', not {line!r}.")
        kind = parts[1] = parts[1].lower()
        if kind not in KINDS:
            raise BadInput(f"{name}:{number}: {kind!r} is not a kind. {did_you_mean(kind, KINDS)}")
        entry = Entry(*(map(unquote, parts) if "%" in line else parts))
        if entry in entries:
            above, earlier = entries[entry]
            comments, after = [*above, *comments], " ".join(dict.fromkeys(filter(None, [earlier, after])))
        entries[entry], comments = (tuple(comments), after), []
    baseline.closing = tuple(comments)
    return baseline
