"""Who is running right now, and the record of where and for whom each resource was made."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from types import FrameType
from typing import TYPE_CHECKING, Any

from pytest_torchguard.model import SESSION, Owner
from pytest_torchguard.system import open_backend
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.places import Author, Places, RawFrame
from pytest_torchguard.system.real import file_identity, real
from pytest_torchguard.trackers.makers import Maker, maker_of
from pytest_torchguard.trackers.singletons import makes_singleton

if TYPE_CHECKING:
    from pytest_torchguard.trackers.base import Suspect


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


# What a function on the stack means for a birth: its author, the part that it plays, and the maker.
_Role = tuple[Author, str, Maker | None]


class Scene:
    """What all trackers share."""

    def __init__(self, root: str, faults: Faults, off: Collection[str], reaper: int | None) -> None:
        self.faults = faults
        self.off = off
        #: The process that adopts our orphans, if there is one.
        self.reaper = reaper
        self.places = Places(root)
        self.system = open_backend()
        self.patches = Patches(faults)
        self.imports = Imports(self.patches, faults)
        self.cleanups = contextlib.ExitStack()
        self.cleanups.callback(self.system.close)
        self.cleanups.callback(self.patches.undo)

        self.current = NOBODY
        self.runner = real.get_ident()
        self.thread_births: weakref.WeakKeyDictionary[threading.Thread, Birth] = weakref.WeakKeyDictionary()
        self.wholes: dict[int, Whole] = {}
        #: Whether an error that becomes a finding is kept from pytest's own reporting.
        self.intercept_errors = True

        # Trackers do not know each other. They meet here.
        #: Told of each process that starts.
        self.process_listeners: list[Callable[[int, Birth], None]] = []
        #: Each returns objects to hold on to during a garbage collection.
        self.shields: list[Callable[[], list[object]]] = []
        #: The live totals that the timeline shows.
        self.gauges: dict[str, Callable[[], int]] = {}
        #: Descriptors that native code opened for someone known, until the fd tracker takes them.
        self.native_descriptors: dict[int, Birth] = {}
        #: The birth of a native object that opens sockets whenever it likes.
        self.native_networker: Birth | None = None
        #: Whether native code has just started a singleton, whose pipes the fd tracker is about to see.
        self.singleton_started = False

        self._roles: dict[tuple[str, int, str], _Role] = {}
        #: The user's files that have been seen creating something.
        self.user_files: set[str] = set()

    def _role(self, frame: FrameType) -> _Role:
        code = frame.f_code
        key = code.co_filename, code.co_firstlineno, code.co_name
        role = self._roles.get(key)
        if role is None:
            module = str(frame.f_globals.get("__name__"))
            place = f"{module}:{code.co_name}"
            if module.startswith("pluggy."):
                part = "runner"
            elif code.co_filename.startswith("<frozen importlib"):
                part = "import"
            else:
                part = "singleton" if makes_singleton(place) else ""
            role = self._roles[key] = self.places.author(code.co_filename), part, maker_of(place, code)
        return role

    def birth(self, *, brief: bool = False) -> Birth:
        """Record that the calling code is creating something. A brief stack ends at the user's code."""
        tenure, whole = self.current, None
        stack: list[RawFrame] = []
        exempt = past_user = False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            author, part, maker = self._role(frame)
            if part == "runner":
                break
            if author is not Author.PLUGIN:
                code = frame.f_code
                stack.append((code.co_filename, frame.f_lineno, code.co_name))
                exempt = exempt or part == "import" or (part == "singleton" and not past_user)
                if maker and not past_user:
                    whole = self._whole(maker, frame) or whole
                if author is Author.USER:
                    past_user = True
                    if brief and code.co_name != "<module>":
                        self.user_files.add(code.co_filename)
                        break
            frame = frame.f_back

        parent = None
        if real.get_ident() != self.runner:
            parent = self.thread_birth()
            tenure = parent.tenure
            if not past_user:
                stack += parent.stack
                whole = parent.whole or whole
        if exempt and tenure.owner.type != "collection":
            tenure = NOBODY
        return Birth(tenure, tuple(stack), whole, parent)

    def thread_birth(self) -> Birth:
        """The birth of the calling background thread."""
        # threading.current_thread() would register a dummy for a native thread.
        thread = threading._active.get(real.get_ident())  # type: ignore[attr-defined]
        return (self.thread_births.get(thread) if thread is not None else None) or Birth(NOBODY)

    def _whole(self, maker: Maker, frame: FrameType) -> Whole | None:
        instance = frame.f_locals.get("self")
        if maker.delegate:
            instance = getattr(instance, maker.delegate, None)
        key, wholes = id(instance), self.wholes
        if key not in wholes:
            try:
                wholes[key] = Whole(
                    maker, frame.f_code.co_filename, weakref.ref(instance, lambda ref: wholes.pop(key, None))
                )
            except TypeError:
                return None
        return wholes[key]

    def attributing_descriptors(self, birth: Callable[[int], Birth]) -> contextlib.ExitStack:
        """A context for a native call. `birth(fd)` tells whose each descriptor is that it opens."""
        context = contextlib.ExitStack()

        def open_now() -> set[int]:
            return {fd for fd in self.system.descriptors() if file_identity(fd)}

        def attribute(before: set[int]) -> None:
            for fd in open_now() - before:
                self.native_descriptors.setdefault(fd, birth(fd))

        if "fd" not in self.off and (before := self.patches.notify("fd", open_now)) is not None:
            context.callback(self.patches.notify, "fd", attribute, before)
        return context

    def foreign_threads(self) -> bool:
        """Whether a thread of another owner is running, which may be what made a thing of unknown birth."""
        births = (self.thread_births.get(thread) for thread in real.threads())
        return any(birth and birth.tenure not in (self.current, NOBODY) for birth in births)
