"""Whose code a file is, and how to name it the same way on every machine."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterable, Sequence

from pytest_torchguard.model import Frame

RawFrame = tuple[str, int, str]

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_FRAMEWORKS = ("torch/", "_pytest/", "pluggy/")


class Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    #: The standard library, torch and pytest, which only ever act for someone else.
    PLATFORM = enum.auto()
    PLUGIN = enum.auto()


class Places:
    def __init__(self, root: str) -> None:
        self.root = root
        self._roots = (os.path.join(root, ""), os.path.join(os.path.realpath(root), ""))
        self._stdlib = os.path.join(os.path.dirname(enum.__file__), "")
        self._plugin = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
        self._known: dict[str, tuple[Author, str]] = {}

    def _classify(self, file: str) -> tuple[Author, str]:
        if file.startswith(self._plugin):
            return Author.PLUGIN, file
        if installed := _INSTALLED.match(file):
            inside = file[installed.end() :].replace("\\", "/")
            author = Author.PLATFORM if inside.startswith(_FRAMEWORKS) else Author.LIBRARY
            return author, f"site-packages/{inside}"
        if file.startswith(self._stdlib):
            return Author.PLATFORM, "stdlib/" + file[len(self._stdlib) :].replace("\\", "/")
        for root in self._roots:
            if file.startswith(root):
                return Author.USER, file[len(root) :].replace("\\", "/")
        if file.startswith("<doctest"):
            return Author.USER, file
        return Author.PLATFORM if file.startswith("<") else Author.LIBRARY, file

    def _look_up(self, file: str) -> tuple[Author, str]:
        if file not in self._known:
            self._known[file] = self._classify(file)
        return self._known[file]

    def author(self, file: str) -> Author:
        return self._look_up(file)[0]

    def short(self, file: str) -> str:
        return self._look_up(file)[1]

    def frames(self, stack: Iterable[RawFrame]) -> tuple[Frame, ...]:
        return tuple(Frame(self.short(file), line, function) for file, line, function in stack)

    def innermost(self, stack: Sequence[RawFrame], author: Author) -> Frame | None:
        for file, line, function in stack:
            if self.author(file) is author:
                return Frame(self.short(file), line, function)
        return None

    def origin(self, stack: Sequence[RawFrame]) -> Frame | None:
        return self.innermost(stack, Author.USER) or self.innermost(stack, Author.LIBRARY)
