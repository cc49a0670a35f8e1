"""Objects that consist of several resources.

Whatever is created inside one of these methods is a part of its `self`, so that a loader's workers,
pipes and threads become one finding.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from pytest_torchguard.trackers.globs import matches_any


class Maker(NamedTuple):
    subject: str
    #: What to call the object, and its processes or threads.
    title: str
    member: str = ""
    #: Globs on `module:function`.
    methods: tuple[str, ...] = ()
    #: The kind of its finding while it has live processes.
    kind: str = "process"
    #: Whether it has not been told to stop, so that waiting for it is of no use.
    running: Callable[[dict[str, Any]], bool] = lambda attributes: False
    #: Whether it keeps its pipes even after the call that stops it.
    keeps_pipes: bool = False
    #: Whether its thread runs on when it is dropped, and the call that stops it also joins it.
    outlives_its_object: bool = False
    #: If set, the attribute of `self` that is the real whole.
    delegate: str = ""


LOADER = Maker(
    "dataloader",
    "DataLoader iterator",
    "DataLoader worker",
    kind="dataloader",
    running=lambda loader: not loader.get("_shutdown"),
    keeps_pipes=True,
)
_MANAGER = Maker(
    "manager",
    "Manager",
    "Manager process",
    ("multiprocess*.managers:start",),
    running=lambda manager: getattr(manager.get("_state"), "value", None) == 1,
    keeps_pipes=True,
)
MAKERS = (
    Maker(
        "pool",
        "Pool",
        "Pool worker",
        ("multiprocess*.pool:__init__",),
        running=lambda pool: pool.get("_state") == "RUN",
        keeps_pipes=True,
    ),
    Maker(
        "executor",
        "ProcessPoolExecutor",
        "ProcessPoolExecutor worker",
        tuple(
            f"{module}:{method}"
            for module in ("concurrent.futures.process", "*loky.process_executor")
            for method in ("__init__", "submit")
        ),
        running=lambda executor: executor.get("_shutdown_thread") is False,
        keeps_pipes=True,
    ),
    Maker(
        "executor",
        "ThreadPoolExecutor",
        "ThreadPoolExecutor thread",
        ("concurrent.futures.thread:submit",),
        running=lambda executor: executor.get("_shutdown") is False,
    ),
    _MANAGER,
    _MANAGER._replace(methods=("multiprocess*.managers:_connect",), delegate="_manager"),
    Maker("popen", "Popen", methods=("subprocess:__init__",)),
    Maker("mp_process", "Process", methods=("multiprocess*.process:start",), keeps_pipes=True),
    Maker(
        "queue",
        "multiprocessing Queue",
        "Queue feeder thread",
        ("multiprocess*.queues:__init__", "multiprocess*.queues:_start_thread"),
        running=lambda queue: queue.get("_closed") is False,
    ),
    Maker("shared_memory", "SharedMemory", methods=("multiprocess*.shared_memory:__init__",)),
    Maker(
        "summary_writer",
        "TensorBoard writer",
        "TensorBoard writer thread",
        ("*.event_file_writer:__init__",),
        outlives_its_object=True,
    ),
    Maker("log_handler", "logging handler", methods=("logging:_open",)),
    Maker("event_loop", "event loop", methods=("asyncio.selector_events:__init__",)),
)


def maker_of(place: str, code: CodeType) -> Maker | None:
    if code.co_varnames[:1] != ("self",):
        return None
    # Recognised by shape, because torchdata and others carry their own copy of torch's iterator.
    if code.co_name == "__init__" and "_index_queues" in code.co_names:
        return LOADER
    return next((maker for maker in MAKERS if matches_any(place, maker.methods)), None)
