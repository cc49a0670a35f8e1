"""Whose code a file is, and how to name it the same way on every machine."""

import enum
import functools
import os
import re
from collections.abc import Iterable, Sequence
from types import CodeType

from pytest_torchguard.model import Frame
from pytest_torchguard.system.own_packages import OwnPackages

RawFrame = tuple[str, int, str]

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_FRAMEWORKS = ("torch/", "_pytest/", "pluggy/")


def is_inside(frame: RawFrame, code: CodeType | None) -> bool:
    """Whether the frame's line is in this function, or in one nested in it."""
    if code is None or code.co_filename != frame[0]:
        return False
    return code.co_firstlineno <= frame[1] <= _last_line(code)


@functools.lru_cache(maxsize=16)
def _last_line(code: CodeType) -> int:
    return max(line or 0 for _, _, line in code.co_lines())


class CodeOrigin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    #: The standard library, torch and pytest, which only ever act for someone else.
    PLATFORM = enum.auto()
    PLUGIN = enum.auto()


def _prefix(folder: str) -> str:
    return os.path.normcase(os.path.join(folder, ""))


class SourceFiles:
    def __init__(self, root: str) -> None:
        self.root = root
        self._roots = (_prefix(root), _prefix(os.path.realpath(root)))
        self._stdlib = _prefix(os.path.dirname(enum.__file__))
        self._plugin = _prefix(os.path.dirname(os.path.dirname(__file__)))
        self._own = None if _INSTALLED.match(self._roots[0]) else OwnPackages(root)
        self._known: dict[str, tuple[CodeOrigin, str]] = {}

    def _classify(self, file: str) -> tuple[CodeOrigin, str]:
        # On Windows one file has many spellings: editors start pytest in `c:`, and sys.path may have `C:/`.
        normal, file = os.path.normcase(file), file.replace("\\", "/")
        if normal.startswith(self._plugin):
            return CodeOrigin.PLUGIN, file
        if installed := _INSTALLED.match(normal):
            return self._classify_installed(file[: installed.end()], file[installed.end() :])
        if normal.startswith(self._stdlib):
            return CodeOrigin.PLATFORM, "stdlib/" + file[len(self._stdlib) :]
        for root in self._roots:
            if normal.startswith(root):
                return CodeOrigin.USER, file[len(root) :]
        if file.startswith("<doctest"):
            return CodeOrigin.USER, file
        return CodeOrigin.PLATFORM if file.startswith("<") else CodeOrigin.LIBRARY, file

    def _classify_installed(self, site: str, inside: str) -> tuple[CodeOrigin, str]:
        short = f"site-packages/{inside}"
        if inside.startswith(_FRAMEWORKS):
            return CodeOrigin.PLATFORM, short
        if self._own and (source := self._own.source_of(site, inside)):
            return CodeOrigin.USER, source
        return CodeOrigin.USER if self._own and self._own.was_built_here(site, inside) else CodeOrigin.LIBRARY, short

    def _look_up(self, file: str) -> tuple[CodeOrigin, str]:
        if file not in self._known:
            self._known[file] = self._classify(file)
        return self._known[file]

    def code_origin(self, file: str) -> CodeOrigin:
        return self._look_up(file)[0]

    def short(self, file: str) -> str:
        return self._look_up(file)[1]

    def frames(self, stack: Iterable[RawFrame]) -> tuple[Frame, ...]:
        return tuple(Frame(self.short(file), line, function) for file, line, function in stack)

    def innermost(self, stack: Sequence[RawFrame], code_origin: CodeOrigin) -> Frame | None:
        for file, line, function in stack:
            if self.code_origin(file) is code_origin:
                return Frame(self.short(file), line, function)
        return None

    def origin(self, stack: Sequence[RawFrame]) -> Frame | None:
        return self.innermost(stack, CodeOrigin.USER) or self.innermost(stack, CodeOrigin.LIBRARY)
