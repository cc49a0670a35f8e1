"""Rules: `KIND`, `KIND:NAME` and `KIND@FILE`."""

import glob
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.masking import masked
from pytest_torchguard.model import Finding, Frame, Ruling

_RULE = re.compile(r"([^:@]*)([:@]?)(.*)", re.DOTALL)
_ACTIONS: Final = "allow", "fail", "warn"
#: In characters, for a rule and for a line of the baseline.
LONGEST_LINE = 10_000
_LONGEST_QUOTE = 200


class BadInput(Exception):
    """An error in a rule, a setting or the baseline. Its message names the place, and is shown as a usage error."""


def quoted(value: object) -> str:
    """A user's value for an error message. It is short, and shows no secret."""
    if isinstance(value, int) and value.bit_length() > _LONGEST_QUOTE:
        return "a number that large"  # Python refuses to print the largest
    text = masked(repr(value))
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    import difflib  # late, because the watcher of every run loads this module

    choices = list(valid)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


class Rule(NamedTuple):
    kind: str
    name: str | None = None
    file: str | None = None
    reason: str | None = None
    #: Where it is written.
    place: str = ""

    def __str__(self) -> str:
        return self.kind + (f":{self.name}" if self.name else f"@{self.file}" if self.file else "")

    def matches(self, kind: str, names: Collection[str], stack: Sequence[Frame], root: str) -> bool:
        if self.kind not in ("*", kind):
            return False
        if self.name is not None:
            return any(name == self.name or fnmatchcase(name, self.name) for name in names)
        if self.file is not None:
            # Frames are stored relative. The full path lets `*/tests/*` match at the root as well.
            paths = (path for frame in stack for path in (frame.file, f"{root}/{frame.file}"))
            return any(fnmatchcase(path, self.file) for path in paths)
        return True


class RuleSet(NamedTuple):
    """All the rules for one owner. Allow beats fail, and fail beats warn."""

    root: str
    allow: tuple[Rule, ...] = ()
    fail: tuple[Rule, ...] = ()
    warn: tuple[Rule, ...] = ()

    def ruling(self, kind: str, names: Collection[str], stack: Sequence[Frame]) -> Ruling | None:
        for action in _ACTIONS:
            for rule in getattr(self, action):
                if rule.matches(kind, names, stack, self.root):
                    return Ruling(action, str(rule), rule.reason)
        return None


def parse_rule(text: str, place: str, reason: str | None = None) -> Rule:
    match = _RULE.fullmatch(text)
    assert match is not None
    kind, separator, pattern = match[1].strip().lower(), match[2], match[3].strip()
    problem = f"{place}: bad rule {quoted(text)}:"
    if len(text) > LONGEST_LINE:
        raise BadInput(f"{problem} it has more than {LONGEST_LINE:,} characters.")
    if kind != "*" and kind not in KINDS:
        words = re.split(r"[,;\s]+", kind)
        hint = "Write one rule a line." if len(words) > 1 and words[0] in KINDS else did_you_mean(kind, KINDS)
        raise BadInput(f"{problem} {quoted(kind)} is not a kind. {hint}")
    if separator and not pattern:
        raise BadInput(f"{problem} nothing follows {separator!r}. Did you mean {kind!r}?")
    if re.search(r"\s#", pattern):
        raise BadInput(f"{problem} a comment needs a line of its own.")
    # A command line may have spaces and commas too, so only a kind's name shows where a second rule begins.
    kinds = "|".join(KINDS)
    if second := re.search(rf"[,;] ?(({kinds})([,;]|$)|\*@)|[,;\s]({kinds})[:@]|(?<=\*)[,;]$", pattern):
        first = kind + separator + pattern[: second.start()].rstrip(",; ")
        raise BadInput(f"{problem} write one rule a line, or a list in a mark. The first is {quoted(first)}.")
    rule = Rule(kind, pattern if separator == ":" else None, pattern if separator == "@" else None, reason, place)
    if kind != "*" and rule.name and not KINDS[kind].takes_project_names:
        check_name(rule, KINDS[kind].check_names())
    return rule


def check_name(rule: Rule, names: Collection[str]) -> None:
    if names and rule.name and not names_a_check(rule.name, names):
        problem = f"{rule.place}: bad rule {quoted(str(rule))}: {rule.kind} has no check named {quoted(rule.name)}."
        raise BadInput(f"{problem} {did_you_mean(rule.name, names)}")


def names_a_check(pattern: str, names: Iterable[str]) -> bool:
    """A name such as `env.*` stands for many, and the patterns `env.RANK` and `*RANK` can both match one of them."""
    start = re.split(r"[*?\[]", pattern)[0]
    return any(
        fnmatchcase(name, pattern)
        or fnmatchcase(pattern, name)
        or (name.endswith("*") and start != pattern and name.startswith(start))
        for name in names
    )


def parse_rules(texts: Iterable[str], place: str, reason: str | None = None) -> tuple[Rule, ...]:
    lines = (line.strip().lstrip("\ufeff").strip() for text in texts for line in text.splitlines())
    return tuple(parse_rule(line, place, reason) for line in lines if line and not line.startswith("#"))


def narrowest_rule(finding: Finding) -> Rule:
    """The narrowest rule that is sure to match this finding again."""
    names = set(finding.names)
    if len(names) == 1 and KINDS[finding.kind].stable_names:
        return Rule(finding.kind, name=names.pop())
    if frame := finding.library_frame:
        _, package, *inside = frame.file.split("/")
        return Rule(finding.kind, file=f"*/{package}{'/*' if inside else ''}")
    can_be_written = finding.name_glob.isprintable() and not re.search(r"^\s|\s$|\s#", finding.name_glob)
    if finding.name_glob.strip("*/") and can_be_written:
        return Rule(finding.kind, name=finding.name_glob)
    return Rule(finding.kind, file=glob.escape(finding.origin.file)) if finding.origin else Rule(finding.kind)
