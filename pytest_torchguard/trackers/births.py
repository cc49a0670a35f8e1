"""The record of where, for whom and as a part of what each resource was made."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from pytest_torchguard.model import SESSION, Owner
from pytest_torchguard.system.places import Author, Places, RawFrame
from pytest_torchguard.system.real import real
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


class _Function:
    """What a function on the stack means for a birth. Worked out once, since an epoch has thousands of births."""

    __slots__ = ("frames", "importing", "maker", "ours", "plain", "ref", "runner", "singleton", "user")

    def __init__(self, frame: FrameType, places: Places, ref: weakref.ref[Any]) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        author, place = places.author(code.co_filename), f"{module}:{code.co_name}"
        self.ref = ref
        self.ours = author is Author.PLUGIN
        self.user = author is Author.USER
        self.runner = module.startswith("pluggy.")
        self.importing = code.co_filename.startswith("<frozen importlib")
        self.singleton = makes_singleton(place)
        self.maker = maker_of(place, code)
        self.plain = not (self.user or self.runner or self.importing or self.singleton or self.maker)
        #: By instruction, which is quicker to read than a line number.
        self.frames: dict[int, RawFrame] = {}


class Births:
    """Reads a birth off the calling stack."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._functions: dict[int, _Function] = {}
        self._wholes: dict[int, Whole] = {}
        self.of_threads: weakref.WeakKeyDictionary[threading.Thread, Birth] = weakref.WeakKeyDictionary()
        #: The user's files that have been seen creating something.
        self.user_files: set[str] = set()

    def _learn(self, frame: FrameType) -> _Function:
        key, functions = id(frame.f_code), self._functions
        ref = weakref.ref(frame.f_code, lambda ref: functions.pop(key, None))
        function = functions[key] = _Function(frame, self._places, ref)
        return function

    def read(self, tenure: Tenure | None, brief: bool) -> Birth:
        """`tenure` is None in a background thread, which works for whoever started it."""
        functions, whole = self._functions, None
        stack: list[RawFrame] = []
        exempt = past_user = False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            function = functions.get(id(frame.f_code)) or self._learn(frame)
            if function.runner:
                break
            if not function.ours:
                raw = function.frames.get(frame.f_lasti)
                if raw is None:
                    code = frame.f_code
                    raw = function.frames[frame.f_lasti] = code.co_filename, frame.f_lineno, code.co_name
                stack.append(raw)
                if not function.plain:
                    exempt = exempt or function.importing or (function.singleton and not past_user)
                    if function.maker and not past_user:
                        whole = self._whole(function.maker, frame) or whole
                    past_user = past_user or function.user
                    if brief and function.user and raw[2] != "<module>":
                        self.user_files.add(raw[0])
                        break
            frame = frame.f_back

        parent = None
        if tenure is None:
            parent = self.of_this_thread()
            tenure = parent.tenure
            if not past_user:
                stack += parent.stack
                whole = parent.whole or whole
        if exempt and tenure.owner.type != "collection":
            tenure = NOBODY
        return Birth(tenure, tuple(stack), whole, parent)

    def of_this_thread(self) -> Birth:
        # threading.current_thread() would register a dummy for a native thread.
        thread = threading._active.get(real.get_ident())  # type: ignore[attr-defined]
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
