"""The data that every layer shares."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from pytest_torchguard.masking import masked, read_environment

T = TypeVar("T")
K = TypeVar("K")
Severity = Literal["fail", "warn", "note", "accepted"]
Exit = Literal["clean", "bad", "unwatched"]
#: The labels of the lines in a message that say why a finding does not fail.
ONLY_WARNS, ONLY_A_NOTE = "only warns", "only a note"
FAILS_BY, OF_BASELINE = "fails by", "baseline"

#: They only ever open something for their caller, so a rule that named one would accept far too much.
_GENERAL_LIBRARIES = ("torch", "numpy", "_pytest")
_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"  # compiled only when a run needs it
#: GitHub obeys `::error::` after any indentation, and `##[error]` anywhere. A backslash between the groups stops that.
_CI_COMMAND = r"(^\s*:(?=:)|##(?=\[))(.)"


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    @property
    def package(self) -> str:
        """The installed package that it is in, if any."""
        return self.file.split("/")[1].removesuffix(".py") if self.file.startswith("site-packages/") else ""


class Owner(NamedTuple):
    type: Literal["test", "fixture", "collection", "session"]
    name: str


SESSION = Owner("session", "session")


class Resource(NamedTuple):
    kind: str
    name: str


class CacheSlot(NamedTuple):
    """The place in which a global keeps a leak."""

    #: The function that fills it.
    frame: Frame
    #: As an expression, such as `POOLS['train']`.
    name: str
    #: Each start of the whole path to the leak: `POOLS`, `POOLS['train']`, `POOLS['train'].log`.
    starts: tuple[str, ...]
    #: A "cache" is filled once, by whichever test comes first. What is "refilled" looked like one until now.
    sort: Literal["cache", "refilled", "other"]

    @property
    def key(self) -> tuple[str, str]:
        return self.frame.file, self.name


class Count(NamedTuple):
    """How much a finding is, or a part of it, for the baseline."""

    number: int = 1
    #: Whether it is less than a failure, before any rule or flag.
    only_warns: bool = False
    slot: CacheSlot | None = None


class Keeper(NamedTuple):
    """The outermost object that a test has left, on the path to a leak."""

    path: str
    class_name: str


class ChildProcess(NamedTuple):
    pid: int
    name: str
    rank: int | None

    def __str__(self) -> str:
        return f"{self.name if self.rank is None else f'rank {self.rank}'} (pid {self.pid})"


@dataclass(frozen=True)
class Finding:
    """One leaked object, or one event, with its owner."""

    kind: str
    severity: Severity
    owner: Owner
    summary: str
    #: What sort of object or check this is.
    subject: str
    origin: Frame | None = None
    #: The creating stack, innermost frame first.
    stack: tuple[Frame, ...] = ()
    resources: tuple[Resource, ...] = ()
    #: The reference path that keeps the leak alive.
    holder: str | None = None
    #: Where a global cache is filled, when any other test could as well have been the first to do it.
    filled_at: Frame | None = None
    #: Further labelled lines of the message.
    details: tuple[tuple[str, str], ...] = ()
    #: Why the finding is accepted.
    reason: str | None = None
    #: What to do about it.
    fix: str = ""
    #: The child processes in which it was found. Empty for pytest's own.
    processes: tuple[ChildProcess, ...] = ()
    #: For the kind `order`: the test whose result the owner decides, the pytest arguments that show that, and a line
    #: for each path that the owner has changed.
    victim: str = ""
    replay: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    #: After a merge, the reports that had it.
    runs: tuple[str, ...] = ()
    # The fields below are private to the plugin. The JSON report has those that a merge needs under `internal`.
    #: The verb before the origin in a message, as in "opened at". If empty, the kind's is used.
    action: str = ""
    #: A note that a rule accepts keeps its severity, and appears in no report.
    accepted_by: Literal["rule", "baseline", "update"] | None = None
    #: What the check and the rules made of it, before the baseline and the flags.
    ruled_severity: Severity | None = None
    #: Whether its owner has failed for another reason. It then only warns.
    failed_anyway: bool = False
    #: Why an update must not write an entry for it, if so.
    why_no_entry: str = ""
    #: Whether `leak_guard` has failed the test with it already.
    raised: bool = False
    #: The owner's own line, if the origin is in a helper that this line called.
    called_from: Frame | None = None
    #: A glob that matches the names of its resources in every run, if there is one.
    name_glob: str = ""
    #: How many bytes it keeps, if that is known.
    size: int = 0
    counts: tuple[Count, ...] = (Count(),)
    #: Equal for the findings that the baseline has judged together, such as those of one set-up of a fixture.
    check: tuple[int, ...] = ()
    #: All findings that have the same one are shown as one message.
    keeper: Keeper | None = None
    #: Whether the origin's source line may spell out a secret, so that no message shows it.
    secret: bool = False
    #: The source lines of `origin` and `called_from`, in a finding from a report. Otherwise the files have them.
    sources: tuple[str, str] | None = None
    #: The top-level package from whose global the holder's path starts.
    holding_package: str = ""
    #: Whether it comes from guarding children. Many of them can give the same note.
    of_children: bool = False

    def __post_init__(self) -> None:
        """No finding has a secret in it. This is done in the process that found it, which alone knows them all."""
        read_environment()
        vars(self).update(
            summary=masked(self.summary),
            holder=self.holder and masked(self.holder),
            fix=masked(self.fix),
            name_glob=masked(self.name_glob),
            replay=tuple(map(masked, self.replay)),
            changed=tuple(map(masked, self.changed)),
            details=tuple((label, masked(text)) for label, text in self.details),
            resources=tuple(each._replace(name=masked(each.name)) for each in self.resources),
            processes=tuple(each._replace(name=masked(each.name)) for each in self.processes),
        )

    def with_row(self, label: str, text: str) -> "Finding":
        """With this as the last of its `details`, and no other under that label. With none, if the text is empty."""
        others = tuple(row for row in self.details if row[0] != label)
        details = (*others, (label, text)) if text else others
        return self if details == self.details else replace(self, details=details)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal when a rerun, or another worker, finds the same leak."""
        return self.owner, self.kind, self.subject, self.origin, self.severity

    @property
    def names(self) -> list[str]:
        """What a `KIND:NAME` rule is matched against."""
        return [resource.name for resource in self.resources if resource.kind == self.kind]

    @property
    def library_frame(self) -> Frame | None:
        """Where a library did the creating that the origin line asked for. Of several, it is the one that keeps it."""
        called = itertools.takewhile(lambda frame: frame != self.origin, self.stack)
        frames = [frame for frame in called if frame.package and frame.package not in _GENERAL_LIBRARIES]
        return min(frames, key=lambda frame: frame.package != self.holding_package, default=None)

    @property
    def cause(self) -> Frame | None:
        """The line at which one fix would clear all findings like this one."""
        library = self.library_frame
        is_its_doing = library and self.holding_package in ("", library.package)
        return self.filled_at or (library if is_its_doing else self.origin)


class Ruling(NamedTuple):
    """The one of the user's rules that decides about a finding."""

    action: Literal["allow", "fail", "warn"]
    rule: str
    reason: str | None = None

    def severity(self, found: Severity) -> Severity:
        if self.action == "allow":
            return "note" if found == "note" else "accepted"
        return self.action if self.action == "fail" or found == "fail" else found

    def applied_to(self, finding: Finding) -> Finding:
        ruled = replace(finding, severity=self.severity(finding.severity))
        if self.action == "allow":
            return replace(ruled, accepted_by="rule", reason=self.reason or f"allowed by {self.rule}")
        if self.action == "fail" and finding.severity != "fail":
            failing = ruled.with_row(ONLY_WARNS, "").with_row(ONLY_A_NOTE, "")
            return failing.with_row(FAILS_BY, f"torchguard_fail = {self.rule}")
        return ruled


class Rules(Protocol):
    def ruling(self, kind: str, names: Collection[str], stack: Sequence[Frame]) -> Ruling | None: ...


def under_rules(finding: Finding, rules: Rules) -> Finding:
    """For a finding that no check has made, such as that of a bad exit."""
    ruling = rules.ruling(finding.kind, finding.names, finding.stack)
    return ruling.applied_to(finding) if ruling else finding


@dataclass(frozen=True)
class State:
    """A piece of a project's own process-wide state, for the hook `pytest_torchguard_state`."""

    #: Rules match it as `state:NAME`.
    name: str
    #: Returns the current value. It is called around every test, so it should be quick and change nothing.
    read: Callable[[], Any]
    #: Is given an earlier result of `read`, and puts it back. Only `--torchguard-cleanup` calls it.
    restore: Callable[[Any], object] | None = None
    #: What a change is. With "note", clean-up puts the value back and the test still passes.
    severity: Literal["fail", "warn", "note"] = "fail"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise TypeError(f"a State's name must be a string that is not empty, not {self.name!r}")
        if not callable(self.read):
            raise TypeError(f"State {self.name!r}: read must be a function, not a {type(self.read).__name__}")
        if not (self.restore is None or callable(self.restore)):
            raise TypeError(f"State {self.name!r}: restore must be a function, not a {type(self.restore).__name__}")
        if self.severity not in ("fail", "warn", "note"):
            raise ValueError(f"State {self.name!r}: severity must be 'fail', 'warn' or 'note', not {self.severity!r}")


class Fault(NamedTuple):
    """Why one of the plugin's own checks was switched off."""

    message: str
    traceback: str = ""


class Level(NamedTuple):
    """A kind's live total, and what the process has taken from the system for it, if that is known."""

    used: int
    reserved: int = 0


class Sample(NamedTuple):
    """How much of each resource one process held after one test."""

    worker: str
    test: str
    levels: dict[str, Level]
    #: The identities of this test's findings and notes.
    findings: list[tuple[object, ...]]


#: "error" is a failure in the set-up or the teardown.
TestOutcome = Literal["running", "skipped", "passed", "error", "failed"]


@dataclass
class TestRecord:
    """How far one test has come, and how it ended."""

    nodeid: str
    outcome: TestOutcome = "running"
    seconds: float = 0
    guarded: bool = False
    #: Why it failed or was skipped, in one line and in full.
    reason: str = ""
    text: str = ""
    #: The file and line that raised, if it failed by an exception.
    failed_at: str = ""
    #: Equal in two runs for the same failure. See `order/endings.py`.
    failure: str = ""


class ProcessEnd(NamedTuple):
    """What a process's parent has seen of its end."""

    #: Negative for a signal.
    status: int
    #: How long its exit took.
    seconds: float = 0
    hung: bool = False
    #: Whether a signal from outside cut it off. Such an end says nothing about the tests.
    interrupted: bool = False
    #: Whether it was a replay, and was killed for running past its limit.
    out_of_time: bool = False


class JUnitFile(NamedTuple):
    path: Path
    prefix: str
    suite_name: str
    #: The file's time of last change when the run began. It tells an earlier run's file from this run's.
    old_mtime: int | None


#: "passed" is on the test's own account, whatever it leaked. If runs differ, the one that is later in this list counts.
CaseResult = Literal["not run", "unguarded", "skipped", "passed", "failed"]


@dataclass
class Coverage:
    """How much of the suite was seen. That tells an entry which is stale from one whose test did not run."""

    #: Each test that was collected, selected or not, in that order.
    tests: dict[str, CaseResult] = field(default_factory=dict)
    #: The folders, files and classes that were collected, and those that are known to have been left out.
    collected: set[str] = field(default_factory=set)
    left_out: dict[str, CaseResult] = field(default_factory=dict)
    #: The options with which the user chose tests, such as `-m`.
    selection: str = ""
    #: Its number, and how many there are, if pytest-split has chosen the tests.
    shard: tuple[int, int] | None = None
    #: After a merge, the tests of a shard that some leg of the matrix lacks.
    short_of_a_leg: set[str] = field(default_factory=set)
    #: The wider fixtures that were checked.
    fixtures: set[str] = field(default_factory=set)
    #: The kinds that were checked throughout.
    kinds: set[str] = field(default_factory=set)
    #: For each other owner or file that the run's baseline names, whether the source shows that it is gone.
    deleted: dict[str, bool] = field(default_factory=dict)


@dataclass
class BaselineReview:
    """What the findings show about the baseline. Entries are given as lines."""

    stale: list[str] = field(default_factory=list)
    #: The entries that no finding needed, and that are not known to be stale, each with the reason.
    unconfirmed: dict[str, str] = field(default_factory=dict)
    #: For a stale entry, the new one that differs from it only by a name.
    renamed: dict[str, str] = field(default_factory=dict)
    #: What an update has changed.
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    #: How many entries have no count.
    uncounted: int = 0

    def extend(self, later: "BaselineReview") -> None:
        """The entries for `exit` are judged after the others."""
        self.stale += later.stale
        self.unconfirmed |= later.unconfirmed
        self.renamed |= later.renamed
        self.added += later.added
        self.removed += later.removed


@dataclass
class Run:
    """All that the reports say about one pytest run, or about several that were merged."""

    findings: list[Finding] = field(default_factory=list)
    _notes: list[Finding] = field(default_factory=list)
    #: What a rerun or another worker has found again. Only the baseline needs them, since their counts may differ.
    repeats: list[Finding] = field(default_factory=list)
    #: The failures that came too late for any test's report, as a total of memory does.
    unshown: list[Finding] = field(default_factory=list)
    guarded: int = 0
    #: Checks and reports that were switched off, each with the fault that caused it.
    faults: dict[str, Fault] = field(default_factory=dict)
    #: None unless a baseline or a JSON report needs it, and the run has got that far.
    coverage: Coverage | None = None
    baseline: BaselineReview = field(default_factory=BaselineReview)
    samples: list[Sample] = field(default_factory=list)
    exit: Exit = "unwatched"
    #: Why the exit of some process was not judged, if so. That is no fault of the plugin's.
    unseen_exit: str = ""
    #: False until the session has run all its tests, and come to its end without an interrupt or a crash.
    complete: bool = False
    #: The xdist workers that died in mid-run.
    crashed_workers: list[str] = field(default_factory=list)
    #: What could not be checked, each with its reason.
    unchecked: set[str] = field(default_factory=set)
    #: The tests that had failed, if pytest did not live to show them.
    failures: list[TestRecord] = field(default_factory=list)
    #: As `time.time()` gives it. It tells two runs with equal results from one report that is given twice.
    began: float = 0
    #: Of Python and the packages, and the `system`. Empty for a run of this interpreter's.
    versions: dict[str, str] = field(default_factory=dict)
    #: The runs that were merged, by their reports' names.
    parts: dict[str, "Run"] = field(default_factory=dict)

    def add(self, finding: Finding) -> None:
        if finding.severity != "note":
            self.findings.append(finding)
        elif not finding.accepted_by:
            self._notes.append(finding)

    @property
    def notes(self) -> list[Finding]:
        """The same note from many children is one, even if they belong to different tests."""
        alike = grouped(self._notes, lambda it: (it.kind, it.subject, it.origin, it.fix) if it.of_children else id(it))
        return [_one_note(notes) if notes[0].of_children else notes[0] for notes in alike.values()]


def in_all_children(same: list[Finding]) -> Finding:
    """One finding in place of the same from several child processes."""
    processes = {process for each in same for process in each.processes}
    return replace(
        same[0],
        processes=tuple(sorted(processes, key=lambda each: (each.rank or 0, each.pid))),
        resources=tuple(dict.fromkeys(resource for each in same for resource in each.resources)),
        counts=max((each.counts for each in same), key=lambda counts: sum(count.number for count in counts)),
        of_children=True,
    )


def _one_note(notes: list[Finding]) -> Finding:
    note, others = in_all_children(notes), list(dict.fromkeys(each.owner.name for each in notes))[1:]
    number = f" ({len(note.processes)} children)" if note.processes[1:] else ""
    return replace(note, summary=note.summary + number).with_row("also for", first_few(others, 3, "\n"))


def first_few(names: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    rest = [f"and {len(names) - most} more"] if len(names) > most else []
    return separator.join([*names[:most], *rest])


def shortened(text: str, width: int) -> str:
    """The middle goes, because a path ends in the file's name."""
    text = masked(text)
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-(width // 2) :]}"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """In the order in which the keys first come. Unlike `itertools.groupby`, it needs no sorted input."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def file_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def without_group(nodeid: str) -> str:
    """Under --dist=loadgroup, xdist appends "@group" to a node id."""
    return re.sub(r"@[^\]/:]*$", "", nodeid) if "@" in nodeid and "::" in nodeid else nodeid


def function_key(owner: str) -> str:
    """An owner's name without its parameter ids, and without the group that xdist may append."""
    file, separator, name = owner.partition("::")
    return file + separator + name.partition("[")[0].partition("@")[0]


def masked_id(owner: str) -> str:
    """Only a parameter id can hold a secret. A file may be named like one, and a baseline needs its real name."""
    file, separator, name = owner.partition("::")
    function, bracket, parameters = name.partition("[")
    return file + separator + function + bracket + masked(parameters) if bracket else owner


def case_key(owner: str) -> str:
    """An owner's name as it is in every run, and as a baseline's entry for one parameter case has it."""
    return masked_id(without_group(owner))


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("ry"):
        return f"{number} {noun[:-1]}ies"
    return f"{number} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"


def error_line(text: str) -> str:
    """The line of pytest's output that best serves as a reason."""
    lines = re.findall(r"^(?:E {2,}|ERROR: )(.+)", text, re.MULTILINE) or text.strip().splitlines() or [""]
    return masked(lines[-1].strip())[:200]


def printable(text: str) -> str:
    """Names from tests must show no secret, move no cursor, and be nothing that CI takes for a command."""
    return re.sub(_CI_COMMAND, r"\1\\\2", re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], masked(text)))


def in_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"
