"""Inside a replay: noting the names in the code that runs. Each function is read once, when it is first called."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles

RUNNERS = ("_pytest", "pytest", "pluggy", "pytest_torchguard")
#: These are called for a test's imports, which are compared by themselves.
_IMPORTERS = ("importlib", "_frozen_importlib", "_frozen_importlib_external")


@contextlib.contextmanager
def traced_by(trace: Callable[[FrameType, str, object], None] | None) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


class Tracer:
    def __init__(
        self,
        sources: SourceFiles,
        patches: Patches,
        uses: Callable[[set[str]], None],
        reads: Callable[[set[tuple[str, str]]], None] = lambda found: None,
    ) -> None:
        """`uses` gets the project's names and strings, and `reads` the globals in the code that it calls."""
        self._patches = patches
        self._sources = sources
        self._uses = uses
        self._reads = reads
        self._seen: dict[int, CodeType] = {}  # by id, which is quicker than a code object's hash

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if id(code := frame.f_code) not in self._seen:
            self._seen[id(code)] = code
            self._patches.observe("tracing", self._note, frame)  # an error here would be the test's

    def _note(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if self._is_own(frame):
            self._uses({module, *code.co_names, *code.co_freevars, *_strings(code.co_consts)})
        elif self._runs_for_the_project(frame):
            self._reads({(module, name) for name in code.co_names if name in frame.f_globals})

    def _is_own(self, frame: FrameType) -> bool:
        return self._sources.code_origin(frame.f_code.co_filename) is CodeOrigin.USER

    def _runs_for_the_project(self, frame: FrameType | None) -> bool:
        while frame and not self._is_own(frame):
            if str(frame.f_globals.get("__name__")).partition(".")[0] in (*RUNNERS, *_IMPORTERS):
                return False
            frame = frame.f_back
        return frame is not None


def _strings(constants: tuple[object, ...]) -> list[str]:
    nested = [each for value in constants if type(value) is tuple for each in _strings(value)]  # a dict's keys
    return [value for value in constants if type(value) is str] + nested
