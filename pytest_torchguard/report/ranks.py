"""One baseline for all ranks, when pytest itself runs under a launcher. They merge their reports, as shards do."""

import shutil
import tempfile
import zlib
from collections.abc import Collection
from pathlib import Path

from pytest_torchguard.model import BaselineReview, Run
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.staleness import review
from pytest_torchguard.system.files import folder_locked, write_atomically
from pytest_torchguard.system.ranks import WorldRank, launcher_id


def review_with_ranks(run: Run, policy: Policy, kinds: Collection[str]) -> BaselineReview:
    rank = policy.settings.rank
    return review(_with_other_ranks(run, rank, policy, kinds) if rank else run, policy, kinds)


def _with_other_ranks(run: Run, rank: WorldRank, policy: Policy, kinds: Collection[str]) -> Run:
    """Each rank leaves its report in a common folder. Only the last finds them all, and so has a complete run."""
    from pytest_torchguard.policy.merging import merged
    from pytest_torchguard.report.json_report import render
    from pytest_torchguard.report.stored import parse

    settings = policy.settings
    question = zlib.crc32(ascii((str(settings.baseline), sorted(kinds))).encode())  # the watchers ask again, of `exit`
    folder = Path(tempfile.gettempdir(), f"torchguard-ranks-{launcher_id()}-{question:x}")
    names = [f"rank {number}" for number in range(rank.world_size)]
    with folder_locked(folder):
        write_atomically(folder / names[rank.number], render(run, settings))
        there = {name: parse((folder / name).read_bytes(), name) for name in names if (folder / name).exists()}
        if len(there) == len(names):
            shutil.rmtree(folder)
    return merged({name: there.get(name, Run()) for name in names}, policy)
