"""The two things that a kind of leak has to provide: a tracker, and the suspects that it finds."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.scene import Scene


class Rank(enum.IntEnum):
    """When one object consists of several resources, those of the first rank lead its finding."""

    OBJECT = enum.auto()
    PROCESS = enum.auto()
    THREAD = enum.auto()
    MEMORY = enum.auto()
    DESCRIPTOR = enum.auto()


class Facts(NamedTuple):
    """A suspect in words: "2 {noun}s are {state} ({label}, {label})", unless it has a `summary`."""

    #: What rules match: a thread's name, a command line, a path, an address or the name of a check.
    name: str
    #: Selects the advice.
    subject: str
    noun: str = ""
    state: str = ""
    label: str = ""
    size: int = 0
    summary: str = ""
    #: If set, why this is only a warning.
    doubt: str = ""
    details: tuple[tuple[str, str], ...] = ()


class Suspect:
    """Something that appeared while an owner ran. It holds no strong reference to a test's objects."""

    kind: str
    birth: Birth
    rank = Rank.OBJECT
    #: False for an event or a changed setting, which nothing holds and no collection undoes.
    held = True

    def alive(self) -> bool:
        """The cheap question, asked often."""
        return True

    def describe(self) -> Facts:
        """The costly question, asked only of what outlives its owner."""
        raise NotImplementedError

    def may_end(self, threads_at_work: bool) -> bool:
        """Whether it is worth waiting for this to go away by itself."""
        return False

    def handles(self) -> Iterable[Hashable]:
        """How to recognise the Python objects that keep this alive. See `handles.py`."""
        return ()

    def claims(self, other: Suspect) -> bool:
        """Whether `other` is a part of this. Only asked of rank OBJECT."""
        return False

    def weight(self) -> int:
        """What this adds to the live total of its kind."""
        return 1


class Event(Suspect):
    """Something that happened, and stays true."""

    held = False

    def __init__(self, kind: str, birth: Birth, facts: Facts) -> None:
        self.kind = kind
        self.birth = birth
        self.facts = facts

    def describe(self) -> Facts:
        return self.facts


class Tracker(Protocol):
    #: The kinds that depend on it. It is not started if all are switched off. The first is its name.
    kinds: tuple[str, ...]

    def __init__(self, scene: Scene) -> None:
        """Take note of what exists already, and patch the calls that create more."""

    def poll(self) -> Iterable[Suspect]:
        """What has appeared since the last poll. This runs twice a test, so "nothing" must be cheap."""
