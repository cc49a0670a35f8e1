"""Process groups, each with its sockets."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from pytest_torchguard.system.patching import Call
from pytest_torchguard.trackers.base import Facts, Suspect
from pytest_torchguard.trackers.births import NOBODY, Birth
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True

_C10D = "torch.distributed.distributed_c10d"
_STORE = ("<torch.distributed.TCPStore>", 0, "__init__")  # stands for the native frame


def _default_group() -> Any:
    return sys.modules[_C10D].GroupMember.WORLD


class LiveGroup(Suspect):
    """The default group. Subgroups go with it, so they are its owner's."""

    kind = "distributed"

    def __init__(self, tracker: ProcessGroups, birth: Birth) -> None:
        self._tracker = tracker
        self._backend = str(sys.modules[_C10D].get_backend())
        self.birth = birth

    def alive(self) -> bool:
        return self._tracker.group is self and _default_group() is not None

    def describe(self) -> Facts:
        return Facts(self._backend, "process_group", "process group", "not destroyed", self._backend)

    def handles(self) -> Iterable[int]:
        return [id(_default_group())]

    def claims(self, other: Suspect) -> bool:
        return other.birth is self.birth or other.birth.stack[:1] == (_STORE,)


class ProcessGroups:
    kinds: tuple[str, ...] = ("distributed", "fd")

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._made: list[Suspect] = []
        self._birth: Birth | None = None
        self.group: LiveGroup | None = None
        scene.imports.when_loaded("distributed", _C10D, self._patch)

    def _patch(self, c10d: Any) -> None:
        scene = self._scene
        if _default_group() is not None:
            self._birth = scene.native_networker = Birth(NOBODY)
        # These are called by their global names, so `from torch.distributed import ...` is seen too.
        scene.patches.wrap(c10d, "_new_process_group_helper", self._wrap_new_group)
        scene.patches.after("distributed", c10d, "_update_default_pg", self._default_changed)
        scene.patches.wrap(sys.modules["torch.distributed"].TCPStore, "__init__", self._wrap_store)

    def _wrap_new_group(self, new_group: Call) -> Call:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._scene.patches.notify("distributed", self._starting)
            with self._scene.attributing_descriptors(lambda fd: self._birth or self._scene.birth()):
                return new_group(*args, **kwargs)

        return wrapper

    def _starting(self) -> None:
        if _default_group() is None:
            self._birth = self._scene.birth()

    def _wrap_store(self, init: Call) -> Call:
        scene = self._scene

        def whose(fd: int) -> Birth:
            # The first store starts libuv, which keeps two pipes for the life of the process.
            if scene.system.target(fd).startswith("pipe:"):
                return Birth(NOBODY)
            birth = scene.birth()
            birth.stack = (_STORE, *birth.stack)
            return birth

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with scene.attributing_descriptors(whose):
                return init(*args, **kwargs)

        return wrapper

    def _default_changed(self, result: None, pg: object) -> None:
        self.group = self._scene.native_networker = None
        if pg is not None:
            birth = self._scene.native_networker = self._birth or self._scene.birth()
            self.group = LiveGroup(self, birth)
            self._made.append(self.group)

    def poll(self) -> Iterable[Suspect]:
        made, self._made = self._made, []
        return made
