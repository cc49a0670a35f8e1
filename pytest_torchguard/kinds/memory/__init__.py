"""Host memory. What tests keep of it is known only over a whole run, which is the job of the package `memory`.

This tracker serves `assert_steady` and the timeline.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pytest_torchguard.kinds.memory.meter import Meter
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Tracked

if TYPE_CHECKING:
    from pytest_torchguard.kinds.memory.blocks import Blocks

MAY_BE_A_CACHE = "it may be a cache that is meant to stay"


class HostMemory(Tracker):
    @functools.cached_property
    def _blocks(self) -> Blocks:
        from pytest_torchguard.kinds.memory.blocks import Blocks  # few runs need it

        return Blocks(self.context)

    def search(self) -> Iterable[Tracked]:
        return self._blocks.search()

    def level(self) -> int:
        return self.context.shared(Meter).read().in_use

    def reserved(self) -> int:
        return self.context.system.sizes().resident


KIND = Kind(
    "memory",
    HostMemory,
    counts_bytes=True,
    in_children="never",
    timeline_title="Host memory",
    advice={"host_memory": "Drop it, or keep it in a fixture. To record a loss without its graph, keep loss.item()."},
)
