"""One baseline for all ranks, when pytest itself runs under a launcher. Each rank sees only its own findings."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_torchguard.policy.baseline import Baseline, read_baseline
from pytest_torchguard.policy.entries import Entry
from pytest_torchguard.system.files import write_atomically
from pytest_torchguard.system.ranks import WorldRank, launcher_id


def stale_in_every_rank(stale: list[Entry], kinds: Collection[str], path: Path, rank: WorldRank) -> list[Entry]:
    """Each rank leaves its list in a common folder. The last gets what is in all lists, and the others nothing."""
    question = zlib.crc32(ascii((str(path), sorted(kinds))).encode())  # the watchers ask again, about `exit`
    folder = Path(tempfile.gettempdir(), f"torchguard-ranks-{launcher_id()}-{question:x}")
    with _locked(path):
        write_atomically(folder / f"{rank.number}.json", json.dumps(stale))
        lists = [json.loads(file.read_text()) for file in folder.glob("*.json")]
        if len(lists) < rank.world_size:
            return []
        shutil.rmtree(folder)
    return list(set(stale).intersection(*({Entry(*entry) for entry in entries} for entries in lists)))


@contextlib.contextmanager
def updating(path: Path) -> Iterator[Baseline]:
    """Read the baseline anew, and write it afterwards. No other process does so in between."""
    with _locked(path):
        baseline = read_baseline(path) if path.exists() else Baseline()
        yield baseline
        baseline.write(path)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            # Lock the folder: an update replaces the file, and a lock file would litter the project.
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
