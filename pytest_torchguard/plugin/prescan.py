"""Guessing before collection whether any test is marked, because the watcher can't start later."""

import argparse
import ast
import contextlib
import enum
import fnmatch
import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator

import pytest

_MOST_FILES = 5_000
_MOST_FOLDERS = 5_000
_NAMES = ("torchguard", "leak_guard")


class Sighting(enum.IntEnum):
    NOTHING = 0
    #: Only an argument named `leak_guard`, which may yet turn out to be a fixture of the project's own.
    ARGUMENT = 1
    #: The mark, or one of our names in a string. Either may also be applied while a test runs.
    MARK = 2


def marks_in_sight(config: pytest.Config, options: argparse.Namespace) -> Sighting:
    """After a miss the leak checks still run, and the summary says that the exit was not watched."""
    return sighting_in(itertools.islice(files_of_run(config, options), _MOST_FILES))


def sighting_in(paths: Iterable[str]) -> Sighting:
    asking, defining = [], []
    for path in paths:
        for node in _nodes(path):
            if _is_mark(node):
                return Sighting.MARK
            if isinstance(node, ast.arg) and node.arg == "leak_guard":
                asking.append(path)
            elif _replaces_our_fixture(node):
                defining.append(path.removesuffix("conftest.py"))
    ours = any(not path.startswith(tuple(defining)) for path in asking)
    return Sighting.ARGUMENT if ours else Sighting.NOTHING


def _nodes(path: str) -> Iterator[ast.AST]:
    """The file's syntax, if its text has one of our names at all. Comments are not a part of it."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), open(path, "rb", buffering=0) as file:
        text = file.read()
        if b"torchguard" in text or b"leak_guard" in text:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # pytest will show them when it imports the file
                return ast.walk(ast.parse(text))
    return iter(())


def _is_mark(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return "torchguard" in name and not name.startswith("pytest_torchguard")
        # As in add_marker("torchguard") and getfixturevalue("leak_guard"), perhaps by way of a variable.
        case ast.Call(args=values) | ast.List(elts=values) | ast.Tuple(elts=values):
            return any(isinstance(each, ast.Constant) and each.value in _NAMES for each in values)
        case ast.Assign(value=ast.Constant(value=text)):
            return text in _NAMES
    return False


def _replaces_our_fixture(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef(name="leak_guard") | ast.AsyncFunctionDef(name="leak_guard"):
            return not any(argument.arg == "leak_guard" for argument in node.args.args)
        case ast.alias(name="leak_guard") | ast.keyword(arg="name", value=ast.Constant(value="leak_guard")):
            return True
    return False


def _matcher(globs: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(os.path.basename(each)) for each in globs) or "$^")


def files_of_run(config: pytest.Config, options: argparse.Namespace) -> Iterator[str]:
    here, root = str(config.invocation_params.dir), str(config.rootpath)
    targets = [os.path.join(here, arg.partition("::")[0]) for arg in getattr(options, "file_or_dir", None) or ()]
    targets = [target for target in targets if os.path.exists(target)]
    if not targets and here == root:
        targets = [path for each in config.getini("testpaths") for path in glob.glob(each, recursive=True)]
    wanted = _matcher([*config.getini("python_files"), "conftest.py"])
    skipped = _matcher([*config.getini("norecursedirs"), "__pycache__"])
    folders, above = [], {}
    for target in map(os.path.abspath, targets or [here]):
        if os.path.isdir(target):
            folders.append(target)
        else:
            yield target
        while target.startswith(root) and target != root:
            target = os.path.dirname(target)
            above[os.path.join(target, "conftest.py")] = True
    yield from above
    for folder in itertools.islice(folders, _MOST_FOLDERS):  # it grows as it is read
        with contextlib.suppress(OSError):
            entries = list(os.scandir(folder))
            if not any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
                folders += [e.path for e in entries if e.is_dir() and not skipped.match(e.name)]
                yield from [entry.path for entry in entries if wanted.match(entry.name)]
