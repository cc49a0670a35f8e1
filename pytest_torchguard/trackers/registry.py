"""The trackers, in the order in which they are polled."""

from pytest_torchguard.trackers.base import Tracker
from pytest_torchguard.trackers.checkpoint import Checkpoints
from pytest_torchguard.trackers.cuda import Cuda
from pytest_torchguard.trackers.dataloader import DataLoaders
from pytest_torchguard.trackers.descriptors import Descriptors
from pytest_torchguard.trackers.distributed import ProcessGroups
from pytest_torchguard.trackers.processes import Processes
from pytest_torchguard.trackers.shared_memory import SharedMemory
from pytest_torchguard.trackers.state import State
from pytest_torchguard.trackers.teardown import IgnoredErrors
from pytest_torchguard.trackers.threads import Threads

TRACKERS: tuple[type[Tracker], ...] = (
    Threads,
    Processes,
    DataLoaders,
    SharedMemory,
    Descriptors,
    ProcessGroups,
    Cuda,
    State,
    Checkpoints,
    IgnoredErrors,
)
