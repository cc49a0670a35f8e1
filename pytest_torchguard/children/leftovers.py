"""What a child has left at its exit. The child packs it, and pytest's process checks it as it does its own."""

import copy
import pickle
from collections.abc import Hashable

from pytest_torchguard.model import ChildProcess
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Tracked


def pack(item: Tracked, process: ChildProcess) -> bytes:
    """Empty if it goes with its process."""
    if (left := item.after_exit()) is None:
        return b""
    description, left = left.describe()._replace(process=process), copy.copy(left)
    del left.creation
    try:
        return pickle.dumps((item.kind, description, None if isinstance(left, Event) else left))
    except (TypeError, pickle.PicklingError):  # it refers to objects of this process, so only its description can leave
        return pickle.dumps((item.kind, description, None))


def unpack(packed: bytes, creation: Creation) -> Tracked:
    kind, description, item = pickle.loads(packed)
    return _Leftover(item, creation, description.process) if item else Event(kind, creation, description)


class _Leftover(Tracked):
    holdable = False

    def __init__(self, item: Tracked, creation: Creation, process: ChildProcess) -> None:
        self._item, self._process, self.kind = item, process, item.kind
        self.creation = item.creation = creation

    def alive(self) -> bool:
        return self._item.alive()  # the test may have removed it since

    def describe(self) -> Description:
        return self._item.describe()._replace(process=self._process)

    def counted_as(self) -> Hashable:
        return self._item.counted_as()

    def may_end(self, threads_at_work: bool) -> bool:
        return True  # a script's resource tracker cleans up a moment after its end

    def release(self) -> str:
        return self._item.release()
