"""The paths that a command names, as in `rm -rf outputs/*`."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from typing import Any


def named_paths(command: Any, folder: str) -> Iterator[str]:
    """Most words are no path, and then lead to nothing."""
    for argument in command if isinstance(command, list | tuple) else [command]:
        text = os.fsdecode(argument) if isinstance(argument, str | bytes | os.PathLike) else ""
        for word in {text, *re.findall(r"""[^\s;&|<>()='"]+""", text)}:  # it may be a shell's line
            path = os.path.join(folder, word)
            yield from glob.glob(path) if "*" in word else [path]
