"""The memory pool of a `CUDAGraph` that is kept. Its blocks count as free, but nothing else can use them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from pytest_torchguard.kinds.cuda.allocator import OnDevice
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation, Description, Hint, Tracked


class Pool(OnDevice):
    def __init__(self, graph: weakref.ref[Any], size: int, creation: Creation) -> None:
        self._graph = graph
        self._size = size
        self.creation = creation

    def alive(self) -> bool:
        return self._graph() is not None

    def weight(self) -> int:
        return self._size

    def handles(self) -> Iterable[Hashable]:
        return [id(self._graph())]

    def describe(self) -> Description:
        return self._description("CUDAGraph", "still holding its memory pool")._replace(
            subject="graph_pool",
            note_reason="a graph is often captured once and kept",
            expected_if_unheld=True,  # torch's compiler keeps its own graphs
            action="captured",
        )


class Captured(Hint):
    kind = "cuda"

    def __init__(self, graph: object, torch: Any, context: TrackerContext) -> None:
        self._graph: weakref.ref[Any] = weakref.ref(graph)
        self._torch = torch
        self._searched = False
        self.creation = context.creation()

    def alive(self) -> bool:
        return self._graph() is not None and not self._searched

    def search(self) -> list[Tracked]:
        self._searched, size = True, 0
        with contextlib.suppress(RuntimeError):  # the graph was reset, or its allocator has no snapshots
            pool = tuple(self._torch._C._CUDAGraph.pool(self._graph()))
            segments = self._torch.cuda.memory.memory_snapshot()
            size = sum(each["total_size"] for each in segments if each.get("segment_pool_id") == pool)
        return [Pool(self._graph, size, Creation(self.creation.scope, self.creation.stack))] if size else []
