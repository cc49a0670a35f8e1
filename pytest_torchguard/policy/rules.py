"""Rules: `KIND`, `KIND:NAME` and `KIND@FILE`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from pytest_torchguard.model import KINDS, Finding
from pytest_torchguard.policy.errors import BadInput, did_you_mean

_RULE = re.compile(r"([^:@]*)([:@]?)(.*)", re.DOTALL)
#: The kinds whose names are a closed list, so that a misspelt one can be caught.
CHECK_NAMES = {
    "state": (
        "sharing_strategy",
        "start_method",
        "default_dtype",
        "default_device",
        "grad_mode",
        "deterministic",
        "num_threads",
        "fd_limit",
    ),
    "cuda": ("memory", "context", "device", "stream", "capture", "sticky_error"),
}


class Rule(NamedTuple):
    kind: str
    name: str | None = None
    file: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return self.kind + (f":{self.name}" if self.name else f"@{self.file}" if self.file else "")

    def matches(self, finding: Finding, root: str) -> bool:
        if self.kind not in ("*", finding.kind):
            return False
        if self.name is not None:
            return any(name == self.name or fnmatchcase(name, self.name) for name in finding.names)
        if self.file is not None:
            # Frames are stored relative. The full path lets `*/tests/*` match at the root as well.
            paths = (path for frame in finding.stack for path in (frame.file, f"{root}/{frame.file}"))
            return any(fnmatchcase(path, self.file) for path in paths)
        return True


def parse_rule(text: str, place: str, reason: str | None = None) -> Rule:
    match = _RULE.fullmatch(text)
    assert match is not None
    kind, separator, glob = match[1].strip().lower(), match[2], match[3].strip()
    problem = f"{place}: bad rule {text!r}:"
    if kind != "*" and kind not in KINDS:
        words = re.split(r"[,;\s]+", kind)
        hint = "Write one rule a line." if len(words) > 1 and words[0] in KINDS else did_you_mean(kind, KINDS)
        raise BadInput(f"{problem} {kind!r} is not a kind. {hint}")
    if separator and not glob:
        raise BadInput(f"{problem} nothing follows {separator!r}. Did you mean {kind!r}?")
    if re.search(r"\s#", glob):
        raise BadInput(f"{problem} a comment needs a line of its own.")
    names = CHECK_NAMES.get(kind) if separator == ":" else None
    if names and not any(fnmatchcase(name, glob) for name in names):
        raise BadInput(f"{problem} {kind} has no check named {glob!r}. {did_you_mean(glob, names)}")
    return Rule(kind, glob if separator == ":" else None, glob if separator == "@" else None, reason)


def parse_rules(texts: Iterable[str], place: str, reason: str | None = None) -> tuple[Rule, ...]:
    lines = (line.strip().lstrip("\ufeff").strip() for text in texts for line in text.splitlines())
    return tuple(parse_rule(line, place, reason) for line in lines if line and not line.startswith("#"))
