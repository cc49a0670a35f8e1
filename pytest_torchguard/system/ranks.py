"""Whether a launcher such as torchrun has started this process as one of several ranks."""

import functools
import os
from collections.abc import Mapping
from typing import NamedTuple

#: The variables that hold the rank and the number of ranks: of torchrun, Open MPI, MPICH and srun.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class WorldRank(NamedTuple):
    number: int
    world_size: int


def rank_in(environment: Mapping[str, str]) -> WorldRank | None:
    """None unless there are several ranks."""
    for names in _VARIABLES:
        number, size = (environment.get(name, "").strip() for name in names)
        if number.isdecimal() and size.isdecimal():
            return WorldRank(int(number), int(size)) if int(size) > max(1, int(number)) else None
    return None


@functools.cache
def this_rank() -> WorldRank | None:
    """Remembered from the first call, because conftests and tests set these variables too."""
    return rank_in(os.environ)


def launcher_id() -> str:
    """The same in all ranks of one run on this machine: it names the nearest ancestor that is not a rank."""
    import psutil  # late, because it is slow to import

    for ancestor in psutil.Process().parents():
        try:
            if rank_in(ancestor.environ()):
                continue
        except psutil.AccessDenied:  # Slurm's launcher runs as root
            pass
        return f"{ancestor.pid}-{ancestor.create_time():.0f}"
    return ""
