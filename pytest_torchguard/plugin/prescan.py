"""Guessing before collection whether any test is marked, because the watcher can't start later."""

import argparse
import contextlib
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterator

import pytest

_MOST_FILES = 5_000
_MOST_FOLDERS = 5_000


def marks_in_sight(config: pytest.Config, options: argparse.Namespace) -> bool:
    """A false hit is harmless. After a miss the leak checks still run, and the summary says so."""
    for path in itertools.islice(files_of_run(config, options), _MOST_FILES):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            text = file.read(1 << 22)
            if b"torchguard" in text or b"leak_guard" in text:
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
