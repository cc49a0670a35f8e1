"""The paths that a command names, as in `rm -rf outputs/*`."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from typing import Any

_WORD = re.compile(r"""(>?)\s*("[^"]+"|'[^']+'|[^\s;&|<>()='"]+)""")


def named_paths(command: Any, folder: str) -> Iterator[tuple[str, bool]]:
    """Each with whether a shell redirects output to it. Most words are no path, and then lead to nothing."""
    arguments = command if isinstance(command, list | tuple) else [command]
    texts = [os.fsdecode(each) for each in arguments if isinstance(each, str | bytes | os.PathLike)]
    yield from ((os.path.join(folder, text), False) for text in texts)
    is_shell = len(texts) == 1 or (len(texts) > 2 and texts[0].endswith("sh"))
    for arrow, word in _WORD.findall(texts[-1]) if is_shell else ():
        path = os.path.join(folder, word.strip("'\""))
        yield from ((each, bool(arrow)) for each in (glob.glob(path) if "*" in word else [path]))
