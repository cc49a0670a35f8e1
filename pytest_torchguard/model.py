"""The data that every layer shares, and its plain form for JSON and for crossing process borders."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

KINDS = (
    "dataloader",
    "process",
    "thread",
    "fd",
    "shm",
    "distributed",
    "cuda",
    "state",
    "checkpoint",
    "teardown",
    "exit",
)

Severity = Literal["fail", "warn", "accepted"]
Plain = dict[str, Any]


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Owner(NamedTuple):
    type: Literal["test", "fixture", "collection", "session"]
    name: str


SESSION = Owner("session", "session")


class Resource(NamedTuple):
    kind: str
    name: str


@dataclass(frozen=True)
class Finding:
    """One leaked object, or one event, with its owner."""

    kind: str
    severity: Severity
    owner: Owner
    summary: str
    #: What sort of object or check this is. It selects the advice.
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

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal when a rerun, or another worker, finds the same leak."""
        return self.owner, self.kind, self.subject, self.origin, self.severity

    @property
    def names(self) -> list[str]:
        """What a `KIND:NAME` rule is matched against."""
        return [resource.name for resource in self.resources if resource.kind == self.kind]


def to_plain(finding: Finding) -> Plain:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "owner": finding.owner._asdict(),
        "origin": finding.origin and finding.origin._asdict(),
        "summary": finding.summary,
        "subject": finding.subject,
        "stack": [frame._asdict() for frame in finding.stack],
        "resources": [resource._asdict() for resource in finding.resources],
        "holder": finding.holder,
        "filled_at": finding.filled_at and finding.filled_at._asdict(),
        "details": dict(finding.details),
        "reason": finding.reason,
        "fix": finding.fix,
    }


def from_plain(plain: Plain) -> Finding:
    return Finding(
        kind=plain["kind"],
        severity=plain["severity"],
        owner=Owner(**plain["owner"]),
        origin=plain["origin"] and Frame(**plain["origin"]),
        summary=plain["summary"],
        subject=plain["subject"],
        stack=tuple(Frame(**frame) for frame in plain["stack"]),
        resources=tuple(Resource(**resource) for resource in plain["resources"]),
        holder=plain["holder"],
        filled_at=plain["filled_at"] and Frame(**plain["filled_at"]),
        details=tuple(plain["details"].items()),
        reason=plain["reason"],
        fix=plain["fix"],
    )


class Sample(NamedTuple):
    """How much of each resource one process held after one test."""

    worker: str
    test: str
    levels: dict[str, int]
    #: Where this test's findings are in the run's list.
    findings: list[int]


@dataclass
class Run:
    """All that the reports say about one pytest run."""

    findings: list[Finding] = field(default_factory=list)
    guarded: int = 0
    #: Checks and reports that were switched off, each with the fault that caused it.
    faults: dict[str, str] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    exit: Literal["clean", "bad", "unwatched"] = "unwatched"
    #: False until the session has come to its end without an interrupt or a crash.
    complete: bool = False


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("ry"):
        return f"{number} {noun[:-1]}ies"
    return f"{number} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"


def in_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"
