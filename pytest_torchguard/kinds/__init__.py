"""What the plugin finds. Each file or folder here defines one `KIND`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_torchguard.tracking.kind import Kind

#: In the order in which their trackers are polled.
_ALWAYS = (
    "thread",
    "process",
    "shm",
    "fd",
    "state",
    "teardown",
    "memory",
    "disk",
    "exit",
    "order",
)
#: These are loaded once the tests have imported torch.
_WITH_TORCH = ("cuda", "dataloader", "distributed", "checkpoint")


class _Kinds(Mapping[str, "Kind"]):
    """A kind is imported when it is first looked up. Their names alone cost nothing."""

    def __init__(self) -> None:
        #: For each kind, the module whose import starts it.
        self.started_by = dict.fromkeys(_ALWAYS, "sys") | dict.fromkeys(_WITH_TORCH, "torch")
        self.loaded: dict[str, Kind] = {}

    def __getitem__(self, name: str) -> Kind:
        if name in self and name not in self.loaded:
            self.loaded[name] = importlib.import_module(f"{__name__}.{name}").KIND
        return self.loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.started_by

    def __iter__(self) -> Iterator[str]:
        return iter(self.started_by)

    def __len__(self) -> int:
        return len(self.started_by)


KINDS = _Kinds()
