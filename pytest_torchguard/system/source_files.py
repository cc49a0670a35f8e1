"""Whose code a file is, and how to name it the same way on every machine."""

import enum
import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath, PureWindowsPath
from types import CodeType

from pytest_torchguard.model import Frame
from pytest_torchguard.system.own_packages import OwnPackages

RawFrame = tuple[str, int, str]

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_FRAMEWORKS = ("torch/", "_pytest/", "pluggy/")
#: How the names from `SourceFiles.short` and `portable` begin, for a file that is not the project's.
IN_PACKAGES, _OUTSIDE = "site-packages/", ".../"
OF_PLATFORM = ("<", "stdlib/", *(IN_PACKAGES + each for each in _FRAMEWORKS))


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
        short = IN_PACKAGES + inside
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


def _is_absolute(file: str) -> bool:
    """On any system, because the baseline may have been written on another."""
    return bool(PureWindowsPath(file).root)


def is_in_project(file: str) -> bool:
    return not (file.startswith((IN_PACKAGES, _OUTSIDE, *OF_PLATFORM)) or _is_absolute(file))


def portable(file: str) -> str:
    """Outside the project, only the end of a path is the same on another machine."""
    return _OUTSIDE + PurePath(file).name if _is_absolute(file) else file


def same_file(recorded: str, seen: str) -> bool:
    """`src/shards/io.py` is the same file as `site-packages/shards/io.py`, and as `/elsewhere/shards/io.py`."""
    if recorded == seen:
        return True
    if any(file.startswith(_OUTSIDE) or _is_absolute(file) for file in (recorded, seen)):
        return PurePath(recorded).name == PurePath(seen).name and not seen.startswith(OF_PLATFORM)
    installed, source = (recorded, seen) if recorded.startswith(IN_PACKAGES) else (seen, recorded)
    if not installed.startswith(IN_PACKAGES) or source.startswith((IN_PACKAGES, *OF_PLATFORM)):
        return False
    return f"/{source}".endswith(f"/{installed.removeprefix(IN_PACKAGES)}")
