"""What a child has left at its exit. The child packs it, and pytest's process checks it as it does its own."""

import contextlib
import copy
import pickle
from collections.abc import Hashable

from pytest_torchguard.model import ChildProcess
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Tracked


def pack(item: Tracked) -> bytes:
    """Empty if it goes with its process."""
    if (left := item.after_exit()) is None:
        return b""
    if not isinstance(left, Event):
        alone = copy.copy(left)
        del alone.creation
        with contextlib.suppress(TypeError, pickle.PicklingError):  # it refers to objects of this process
            return pickle.dumps(alone)
    return pickle.dumps((item.kind, left.describe()))


def unpack(packed: bytes, creation: Creation, process: ChildProcess) -> Tracked:
    if isinstance(left := pickle.loads(packed), Tracked):
        return _Leftover(left, creation, process)
    kind, description = left
    return Event(kind, creation, description._replace(process=process))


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
