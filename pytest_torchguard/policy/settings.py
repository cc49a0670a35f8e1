"""What the user has asked for, for the run and for one test."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import JUnitFile, without_group
from pytest_torchguard.policy.rules import BadInput, Rule, RuleSet, quoted
from pytest_torchguard.system.ranks import WorldRank

#: For any number. It is over thirty years in seconds, and the system's timers still take it.
LARGEST_NUMBER = 10**9
#: The name of a fault in bringing it up to date.
BASELINE = "the baseline"


class Settings(NamedTuple):
    root: Path
    guard_all: bool = False
    report_only: bool = False
    strict: bool = False
    isolate: bool = False
    children: bool = False
    cleanup: bool = False
    bisect: bool = False
    #: A node id, or nothing.
    bisect_test: str = ""
    verbose: bool = False
    json: Path | None = None
    html: Path | None = None
    baseline: Path | None = None
    update_baseline: bool = False
    allow: tuple[Rule, ...] = ()
    warn: tuple[Rule, ...] = ()
    fail: tuple[Rule, ...] = ()
    grace: float = 2
    exit_timeout: float = 60
    bisect_budget: float = 300
    stall: float = 0
    #: In MiB.
    size_threshold: float = 64
    #: Set if pytest itself is one of several ranks.
    rank: WorldRank | None = None
    #: How the flags begin. Those of `torchguard merge` are shorter.
    flag_prefix: str = "--torchguard-"

    def flag(self, name: str) -> str:
        return self.flag_prefix + name

    @property
    def off(self) -> frozenset[str]:
        """The kinds that a bare rule in the ini file switches off."""
        bare = {rule.kind for rule in self.allow if rule.name is None and rule.file is None}
        return frozenset(KINDS if "*" in bare else bare)

    @property
    def searches_order(self) -> bool:
        return self.bisect or bool(self.bisect_test)

    def asks_about(self, nodeid: str) -> bool:
        """Whether --torchguard-bisect-test names this test, or its function."""
        return bool(self.bisect_test) and self.bisect_test in (nodeid, without_group(nodeid), nodeid.partition("[")[0])

    def rules(self, of_marks: tuple[Rule, ...] = ()) -> RuleSet:
        return RuleSet(self.root.as_posix(), of_marks + self.allow, self.fail, self.warn)


class RunInfo(NamedTuple):
    """How the run was started. That is needed to replay tests and to amend the reports."""

    settings: Settings
    cwd: Path
    #: What follows the interpreter in the command that starts pytest as it was started, such as `-m pytest`.
    launcher: list[str]
    args: list[str]
    #: `args` without those that select tests or write reports.
    options: list[str]
    #: The options that give the plugins which shuffle tests the seeds of this run.
    seeds: list[str]
    ini_file: Path | None
    junit: JUnitFile | None
    last_failed: Path | None
    #: As `time.time()` gives it.
    began: float


class MarkOptions(NamedTuple):
    """What the marks say about one guarded test."""

    allow: tuple[Rule, ...] = ()
    grace: float | None = None
    cpu_only: bool = False
    isolate: bool = False
    children: bool = False


def parse_seconds(value: object, place: str) -> float:
    return _parse_amount(value, place, "seconds", "2 or 0.5")


def parse_mebibytes(value: object, place: str) -> float:
    return _parse_amount(value, place, "MiB", "64 or 0.5")


def _parse_amount(value: object, place: str, unit: str, examples: str) -> float:
    if isinstance(value, (str, int, float)) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            amount = float(value.strip().strip("'\"") if isinstance(value, str) else value)
            if 0 <= amount <= LARGEST_NUMBER:
                return amount
    expected = f"a number of {unit} from 0 to {LARGEST_NUMBER:,}, such as {examples}"
    raise BadInput(f"{place}: expected {expected}, not {quoted(value)}")


def parse_switch(value: object, place: str) -> bool:
    word = str(value).strip().strip("'\"").lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise BadInput(f"{place}: expected true or false, not {quoted(value)}")


def check_own_files(paths: Mapping[str, Path | None], reports: Iterable[Path] = ()) -> None:
    """`paths` are by their flags. Each must differ from the others, and from the `reports` that are to be merged."""
    taken = {report.resolve(): "one of the reports to merge" for report in reports}
    for flag, path in paths.items():
        if path:
            if (real := path.resolve()) in taken:
                raise BadInput(f"{flag} needs a file of its own, but {path} is {taken[real]}.")
            taken[real] = f"the file of {flag}"


def parse_path(text: str, start: Path, place: str, written: bool) -> Path:
    path = start / os.path.expanduser(os.path.expandvars(text.strip()))
    if not text.strip() or path.is_dir() or text.endswith("/"):
        raise BadInput(f"{place}: expected a file, but {text!r} is a folder.")
    if written and path.suffix == ".py":
        raise BadInput(f"{place}: will not overwrite {text!r}. Give the file's name as in {place}=PATH.")
    nearest = next(parent for parent in path.parents if parent.exists())
    if written and not nearest.is_dir():
        raise BadInput(f"{place}: can't write {text!r}, because {nearest} is not a folder.")
    if written and not os.access(path if path.exists() else nearest, os.W_OK):
        raise BadInput(f"{place}: can't write {text!r}: permission denied.")
    return path
