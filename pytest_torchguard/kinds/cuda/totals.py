"""Device memory under an allocator that has totals but no snapshots, such as cudaMallocAsync."""

from __future__ import annotations

import gc
from collections.abc import Hashable, Iterable

from pytest_torchguard.heap.tensors import address_of, all_storages
from pytest_torchguard.kinds.cuda.allocator import Counters, OnDevice, read_counters
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked


class Rise(OnDevice):
    def __init__(self, totals: Totals, device: int, before: int, after: int, addresses: list[int]) -> None:
        """`addresses` are those of the tensors that came with it."""
        self._totals = totals
        self._device = device
        self._before = before
        self._after = after
        self._addresses = addresses
        self.creation = Creation(totals.context.current)

    def weight(self) -> int:
        return min(read_counters(self._device).size, self._after) - self._before

    def alive(self) -> bool:
        return not self._totals.stopped and self.weight() > 0

    def describe(self) -> Description:
        note = "note", "this allocator has no snapshots, so only totals were compared"
        return self._description("rise in device memory", f"left on cuda:{self._device}")._replace(details=(note,))

    def handles(self) -> Iterable[Hashable]:
        return [("address", address) for address in self._addresses]


class Totals:
    def __init__(self, context: TrackerContext) -> None:
        self.context = context
        self.stopped = False
        #: For each device, the size of each tensor's storage by its address, when the total last changed.
        self._storages: dict[int, dict[int, int]] = {}

    def poll(self, before: list[Counters], now: list[Counters]) -> list[Tracked]:
        found: list[Tracked] = []
        for device, (old, new) in enumerate(zip(before, now, strict=True)):
            if new.size != old.size:
                addresses = self._new_addresses(device, new.size)
                if new.size > old.size:
                    found.append(Rise(self, device, old.size, new.size, addresses))
        return found

    def _new_addresses(self, device: int, total: int) -> list[int]:
        found = all_storages(gc.get_objects()) if total else []
        here = [each for each in found if (each.device.type, each.device.index) == ("cuda", device)]
        known, storages = self._storages.get(device, {}), {address_of(each): each.nbytes() for each in here}
        self._storages[device] = storages
        # An earlier test may have replaced a tensor by one of the same size, which leaves the total as it was.
        replaced = {size for address, size in known.items() if address not in storages}
        return [address for address, size in storages.items() if known.get(address) != size and size not in replaced]
