"""What the calling stack says about the resource that is being created."""

import weakref
from types import FrameType
from typing import Any, NamedTuple

from pytest_torchguard.system.source_files import CodeOrigin, RawFrame, SourceFiles
from pytest_torchguard.tracking.singletons import makes_singleton, matches_any
from pytest_torchguard.tracking.tracked import CompositeType

_MOST_ROUTES = 2048


class Reading(NamedTuple):
    #: Innermost first, without the plugin's own frames, and only as far out as the test runner's.
    frames: tuple[RawFrame, ...]
    reaches_user: bool
    #: Whether an import or a singleton is doing the creating, so that no test is to blame.
    exempt: bool
    #: The composites' methods that the user's code has called, outermost first, each with its depth in the stack.
    composites: tuple[tuple[CompositeType, int], ...]


class _Function(NamedTuple):
    code_origin: CodeOrigin
    is_import: bool
    makes_singleton: bool
    composite_type: CompositeType | None
    #: Its callback makes us forget the function. A weakref calls back only while someone keeps it.
    ref: weakref.ref[Any]


class Stacks:
    """An epoch creates thousands of resources by the same few routes, so each route is read once and remembered."""

    def __init__(self, sources: SourceFiles) -> None:
        self._sources = sources
        #: Each kind adds its own as it is loaded.
        self.composite_types: list[CompositeType] = []
        # These three know a code object by its id, and so must forget it when it dies.
        self._functions: dict[int, _Function] = {}
        self._test_runner_code: set[int] = set()
        self._routes: dict[tuple[int, ...], Reading] = {}

    def read(self, start: FrameType) -> Reading:
        steps: list[int] = []
        frame: FrameType | None = start
        while frame is not None and (code := id(frame.f_code)) not in self._test_runner_code:
            steps += code, frame.f_lasti
            frame = frame.f_back
        reading = self._routes.get(route := tuple(steps))
        if reading is None:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            reading = self._routes[route] = self._read_anew(start)
        return reading

    def _read_anew(self, start: FrameType) -> Reading:
        frames: list[RawFrame] = []
        composites: list[tuple[CompositeType, int]] = []
        exempt = past_user = False
        frame: FrameType | None = start
        depth = 0
        while frame is not None:
            code = frame.f_code
            function = self._functions.get(id(code)) or self._learn(frame)
            if id(code) in self._test_runner_code:
                break
            if function.code_origin is not CodeOrigin.PLUGIN:
                frames.append((code.co_filename, frame.f_lineno, code.co_name))
                # A library that calls back into the user's code does not own what that code creates.
                exempt = exempt or function.is_import or (function.makes_singleton and not past_user)
                if function.composite_type and not past_user:
                    composites.insert(0, (function.composite_type, depth))
                past_user = past_user or function.code_origin is CodeOrigin.USER
            frame, depth = frame.f_back, depth + 1
        return Reading(tuple(frames), past_user, exempt, tuple(composites))

    def _learn(self, frame: FrameType) -> _Function:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        key, place = id(code), f"{module}:{code.co_name}"

        def forget(ref: object) -> None:
            self._functions.pop(key, None)
            self._test_runner_code.discard(key)
            self._routes.clear()

        if module.startswith("pluggy."):
            self._test_runner_code.add(key)
        types = self.composite_types if code.co_varnames[:1] == ("self",) else ()
        function = self._functions[key] = _Function(
            self._sources.code_origin(code.co_filename),
            code.co_filename.startswith("<frozen importlib"),
            makes_singleton(place),
            next((each for each in types if each.is_method(code) or matches_any(place, each.methods)), None),
            weakref.ref(code, forget),
        )
        return function
