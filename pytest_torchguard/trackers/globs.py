"""Matching the `*` patterns in the tables of makers and singletons."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches_any(text: str, globs: Iterable[str]) -> bool:
    # Compiling every pattern would add several milliseconds to each run, so look for its longest part first.
    return any(max(glob.split("*"), key=len) in text and fnmatchcase(text, glob) for glob in globs)
