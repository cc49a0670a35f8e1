"""The trackers, by module and class, in the order in which they are polled."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from pytest_torchguard.trackers.base import Tracker


class Registration(NamedTuple):
    module: str
    name: str
    #: It is not even loaded until the tests have imported this.
    needs: str = "sys"
    #: False if it can find nothing as long as no patched call is made and the back end is quiet.
    always: bool = True

    def load(self) -> type[Tracker]:
        return getattr(importlib.import_module(f"{__package__}.{self.module}"), self.name)  # type: ignore[no-any-return]


TRACKERS = (
    Registration("threads", "Threads", always=False),
    Registration("processes", "Processes", always=False),
    Registration("shared_memory", "SharedMemory", always=False),
    Registration("descriptors", "Descriptors", always=False),
    Registration("state", "State"),
    Registration("teardown", "IgnoredErrors", always=False),
    Registration("dataloader", "DataLoaders", needs="torch"),
    Registration("distributed", "ProcessGroups", needs="torch"),
    Registration("cuda", "Cuda", needs="torch"),
    Registration("checkpoint", "Checkpoints", needs="torch"),
)
