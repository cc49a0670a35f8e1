"""The record of where, for whom and as a part of what each resource was made."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from pytest_torchguard.model import SESSION, Owner
from pytest_torchguard.system.source_files import RawFrame, SourceFiles
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.makers import Maker
from pytest_torchguard.trackers.stacks import Stacks

if TYPE_CHECKING:
    from pytest_torchguard.trackers.base import Suspect

_CALLER = 2  # of `Scene.birth`


class Tenure:
    """The time for which an owner answers for what it makes."""

    __slots__ = ("cpu_only", "guarded", "open", "owner", "roots", "suspects")

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.open = True
        self.guarded = False
        self.cpu_only = False
        self.suspects: list[Suspect] = []
        #: For a wider fixture: the objects through which it holds resources.
        self.roots: Callable[[], list[object]] = list


NOBODY = Tenure(SESSION)
NOBODY.open = False


class Whole:
    """A live object that consists of several resources."""

    def __init__(self, maker: Maker, file: str, ref: weakref.ref[Any]) -> None:
        self.maker = maker
        #: Where its class is implemented.
        self.file = file
        self.ref = ref
        self.reported = False

    def attributes(self) -> dict[str, Any]:
        return getattr(self.ref(), "__dict__", {})

    def running(self) -> bool:
        return self.ref() is not None and self.maker.running(self.attributes())


class Birth:
    __slots__ = ("parent", "stack", "tenure", "whole")

    def __init__(
        self,
        tenure: Tenure,
        stack: tuple[RawFrame, ...] = (),
        whole: Whole | None = None,
        parent: Birth | None = None,
    ) -> None:
        self.tenure = tenure
        self.stack = stack
        self.whole = whole
        #: The birth of the background thread that made this.
        self.parent = parent


class Births:
    """Reads a birth off the calling stack."""

    def __init__(self, sources: SourceFiles) -> None:
        self.stacks = Stacks(sources)
        self._wholes: dict[int, Whole] = {}
        self.of_threads: weakref.WeakKeyDictionary[threading.Thread, Birth] = weakref.WeakKeyDictionary()

    def read(self, tenure: Tenure | None, brief: bool) -> Birth:
        """`tenure` is None in a background thread, which works for whoever started it."""
        start = sys._getframe(_CALLER)
        reading = self.stacks.read_anew(start, brief=True) if brief else self.stacks.read(start)
        stack, whole, parent = reading.frames, None, None
        for maker, distance in reading.makers:
            if whole := self._whole(maker, sys._getframe(_CALLER + distance)):
                break
        if tenure is None:
            parent = self.of_this_thread()
            tenure = parent.tenure
            if not reading.reaches_user:
                stack += parent.stack
                whole = parent.whole or whole
        if reading.exempt and tenure.owner.type != "collection":
            tenure = NOBODY
        return Birth(tenure, stack, whole, parent)

    def of_this_thread(self) -> Birth:
        # threading.current_thread() would register a dummy for a native thread.
        thread = threading._active.get(unmocked.get_ident())  # type: ignore[attr-defined]
        return (self.of_threads.get(thread) if thread is not None else None) or Birth(NOBODY)

    def _whole(self, maker: Maker, frame: FrameType) -> Whole | None:
        instance = frame.f_locals.get("self")
        if maker.delegate:
            instance = getattr(instance, maker.delegate, None)
        key, wholes = id(instance), self._wholes
        if key not in wholes:
            try:
                ref = weakref.ref(instance, lambda ref: wholes.pop(key, None))
            except TypeError:
                return None
            wholes[key] = Whole(maker, frame.f_code.co_filename, ref)
        return wholes[key]
