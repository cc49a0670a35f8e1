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
    #: Whether all that it finds comes through `Patches.notify`, so that it is polled only after such a call.
    only_listens: bool = False

    def load(self) -> type[Tracker]:
        return getattr(importlib.import_module(f"{__package__}.{self.module}"), self.name)  # type: ignore[no-any-return]


TRACKERS = (
    Registration("threads", "Threads", only_listens=True),
    Registration("processes", "Processes"),
    Registration("shared_memory", "SharedMemory", only_listens=True),
    Registration("descriptors", "Descriptors"),
    Registration("state", "State"),
    Registration("teardown", "IgnoredErrors", only_listens=True),
    Registration("dataloader", "DataLoaders", needs="torch"),
    Registration("distributed", "ProcessGroups", needs="torch"),
    Registration("cuda", "Cuda", needs="torch"),
    Registration("checkpoint", "Checkpoints", needs="torch"),
)
