"""What a child has left at its exit. The child packs it, and pytest's process checks it as it does its own."""

import copy
import pickle
from collections.abc import Hashable

from pytest_torchguard.model import ChildProcess
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Tracked


def pack(item: Tracked) -> bytes:
    """Empty if it goes with its process."""
    if (left := item.after_exit()) is None:
        return b""
    left = copy.copy(left)
    del left.creation
    try:
        return pickle.dumps(left)
    except (TypeError, pickle.PicklingError):  # it refers to objects of this process, so only its description can leave
        return pack(Event(item.kind, item.creation, item.describe()))


class Leftover(Tracked):
    holdable = False

    def __init__(self, packed: bytes, creation: Creation, process: ChildProcess) -> None:
        self._item: Tracked = pickle.loads(packed)
        self._process = process
        self.kind = self._item.kind
        self.creation = self._item.creation = creation

    def alive(self) -> bool:
        return self._item.alive()  # the test may have removed it since

    def describe(self) -> Description:
        return self._item.describe()._replace(process=self._process)

    def counted_as(self) -> Hashable:
        return self._item.counted_as()

    def may_end(self, threads_at_work: bool) -> bool:
        return not isinstance(self._item, Event)  # a script's resource tracker cleans up a moment after its end
