"""What the plugin finds. Each file or folder here defines one `KIND`."""

import importlib

from pytest_torchguard.tracking.kind import Kind

#: In the order in which their trackers are polled.
_MODULES = (
    "thread",
    "process",
    "shm",
    "fd",
    "state",
    "cuda",
    "dataloader",
    "teardown",
    "distributed",
    "checkpoint",
    "memory",
    "disk",
    "exit",
)
KINDS: dict[str, Kind] = {name: importlib.import_module(f"{__name__}.{name}").KIND for name in _MODULES}
