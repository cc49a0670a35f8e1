"""Which installed files are the project's own, as after `pip install .` or under tox."""

import contextlib
import json
import os
from pathlib import Path

from pytest_torchguard.system.unmocked import exists, read_file, unmocked

_SOURCE_FOLDERS = ("", "src/", "lib/", "python/")


class OwnPackages:
    """In its methods, `site` is a site-packages folder with its last slash, and `inside` a file's path below it."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._folders_with: dict[str, list[str]] = {}
        self._built_here: dict[str, set[str]] = {}

    def source_of(self, site: str, inside: str) -> str | None:
        """The project's file of which it is a copy, relative to the root. A mere namesake is none."""
        if (package := inside.partition("/")[0]) not in self._folders_with:
            self._folders_with[package] = [each for each in _SOURCE_FOLDERS if exists(f"{self._root}/{each}{package}")]
        for folder in self._folders_with[package]:
            with contextlib.suppress(OSError):
                if read_file(f"{self._root}/{folder}{inside}") == read_file(site + inside):
                    return folder + inside
        return None

    def was_built_here(self, site: str, inside: str) -> bool:
        """This also knows a file whose source lies elsewhere in the project, or has been edited since."""
        if site not in self._built_here:
            self._built_here[site] = files = set()
            with contextlib.suppress(OSError):
                for folder in (site + name for name in unmocked.listdir(site) if name.endswith(".dist-info")):
                    files.update(self._files_if_ours(folder))
        return inside in self._built_here[site]

    def _files_if_ours(self, dist_info: str) -> list[str]:
        """An installer records the folder that it was given (PEP 610). `importlib.metadata` would use a fake `open`."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            url = json.loads(read_file(f"{dist_info}/direct_url.json"))["url"]
            if url in (Path(self._root).as_uri(), Path(os.path.realpath(self._root)).as_uri()):
                return [line.partition(",")[0] for line in read_file(f"{dist_info}/RECORD").decode().splitlines()]
        return []
