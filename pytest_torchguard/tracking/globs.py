"""Turning a resource's name into a glob that also matches it in the next run, for the rule that a message offers."""

import re

from pytest_torchguard.masking import masked

# What changes from run to run: tempfile's random names, hashes and UUIDs, any number, and a secret.
_CHANGING = re.compile(r"(?<=tmp)[a-z0-9_]{8}|(?<![a-zA-Z0-9])(?=[0-9a-f-]*\d)[0-9a-f-]{8,}|\d+|\*{3}")


def name_glob(name: str) -> str:
    """`worker-12` gives `worker-*`."""
    parts = _CHANGING.split(masked(name))
    escaped = (re.sub(r"[*?[]", r"[\g<0>]", part) for part in parts)  # glob.escape skips a drive
    return re.sub(r"\*[*.-]*\*", "*", "*".join(escaped))


def path_glob(path: str) -> str:
    """`/tmp/pytest-3/shard7.bin` gives `*/shard*.bin`. Folders differ between machines."""
    *folders, name = re.split(r"[/\\]", path := masked(path))
    return ("*" + path[-len(name) - 1] if folders else "") + name_glob(name)
