"""What the calling stack says about the thing that is being made."""

from __future__ import annotations

import weakref
from types import FrameType
from typing import Any, NamedTuple

from pytest_torchguard.system.source_files import CodeOrigin, RawFrame, SourceFiles
from pytest_torchguard.trackers.makers import Maker, maker_of
from pytest_torchguard.trackers.singletons import makes_singleton

_REMEMBERED = 2048


class Reading(NamedTuple):
    #: Innermost first, without our own frames, and only as far as the runner's.
    frames: tuple[RawFrame, ...]
    reaches_user: bool
    #: Whether an import or a singleton is at work.
    exempt: bool
    #: The makers that the user's code has called, outermost first, each with its distance from the first frame.
    makers: tuple[tuple[Maker, int], ...]


class _Function:
    __slots__ = ("importing", "maker", "ours", "ref", "singleton", "user")

    def __init__(self, frame: FrameType, sources: SourceFiles, ref: weakref.ref[Any]) -> None:
        code = frame.f_code
        author, place = sources.code_origin(code.co_filename), f"{frame.f_globals.get('__name__')}:{code.co_name}"
        self.ref = ref
        self.ours = author is CodeOrigin.PLUGIN
        self.user = author is CodeOrigin.USER
        self.importing = code.co_filename.startswith("<frozen importlib")
        self.singleton = makes_singleton(place)
        self.maker = maker_of(place, code)


class Stacks:
    """An epoch has thousands of births by a few routes, so each route is read once.

    That matters most beside a loader: after each fork, every object that we touch costs the copy of a page.
    """

    def __init__(self, sources: SourceFiles) -> None:
        self._sources = sources
        #: These three know a code object by its id, and so must forget it when it dies.
        self._functions: dict[int, _Function] = {}
        self._runners: set[int] = set()
        self._routes: dict[tuple[int, ...], Reading] = {}
        #: The user's files that have been seen creating something.
        self.user_files: set[str] = set()

    def read(self, start: FrameType) -> Reading:
        steps: list[int] = []
        runners = self._runners
        frame: FrameType | None = start
        while frame is not None and (code := id(frame.f_code)) not in runners:
            steps += code, frame.f_lasti
            frame = frame.f_back
        reading = self._routes.get(route := tuple(steps))
        if reading is None:
            if len(self._routes) >= _REMEMBERED:
                self._routes.clear()
            reading = self._routes[route] = self.read_anew(start)
        return reading

    def read_anew(self, start: FrameType, *, brief: bool = False) -> Reading:
        """A brief reading ends at the user's code."""
        frames: list[RawFrame] = []
        makers: list[tuple[Maker, int]] = []
        exempt = past_user = False
        frame: FrameType | None = start
        distance = 0
        while frame is not None:
            code = frame.f_code
            function = self._functions.get(id(code)) or self._learn(frame)
            if id(code) in self._runners:
                break
            if not function.ours:
                frames.append((code.co_filename, frame.f_lineno, code.co_name))
                exempt = exempt or function.importing or (function.singleton and not past_user)
                if function.maker and not past_user:
                    makers.insert(0, (function.maker, distance))
                past_user = past_user or function.user
                if brief and function.user and code.co_name != "<module>":
                    self.user_files.add(code.co_filename)
                    break
            frame, distance = frame.f_back, distance + 1
        return Reading(tuple(frames), past_user, exempt, tuple(makers))

    def _learn(self, frame: FrameType) -> _Function:
        key = id(frame.f_code)

        def forget(ref: object) -> None:
            self._functions.pop(key, None)
            self._runners.discard(key)
            self._routes.clear()

        if str(frame.f_globals.get("__name__")).startswith("pluggy."):
            self._runners.add(key)
        function = self._functions[key] = _Function(frame, self._sources, weakref.ref(frame.f_code, forget))
        return function
