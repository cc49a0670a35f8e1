"""The objects that consist of processes and their pipes."""

from __future__ import annotations

from typing import Any

from pytest_torchguard.tracking.release import within_time_limit
from pytest_torchguard.tracking.tracked import CompositeType


def _executor_is_running(executor: dict[str, Any]) -> bool:
    in_loky = getattr(executor.get("_flags"), "shutdown", None)
    return executor.get("_shutdown_thread", in_loky) is False


def _stop_pool(pool: Any) -> str:
    within_time_limit(lambda: (pool.terminate(), pool.join()))
    return "terminated the Pool"


def _stop_executor(executor: Any) -> str:
    executor.shutdown(wait=False)  # its tasks may never finish, so its workers are ended next
    return "shut the executor down"


def _stop_manager(manager: Any) -> str:
    within_time_limit(manager.shutdown)
    return "shut the Manager down"


_MANAGER = CompositeType(
    "manager",
    "Manager",
    "Use `with Manager() as manager:`, or call manager.shutdown().",
    ("multiprocess*.managers:start",),
    process_noun="Manager process",
    running=lambda manager: getattr(manager.get("_state"), "value", None) == 1,
    release=_stop_manager,
    keeps_pipes=True,
)
_EXECUTOR_MODULES = ("concurrent.futures.process", "*loky.process_executor")
_EXECUTOR_METHODS = ("__init__", "submit", "_adjust_process_count")

PROCESS = CompositeType(
    "mp_process",
    "Process",
    "Call process.join(), after process.terminate() if it won't end.",
    ("multiprocess*.process:start",),
    keeps_pipes=True,
)

COMPOSITES = (
    # If its own thread is the last to drop it, that thread deadlocks and the workers stay. So a Pool that is dropped
    # without `terminate()` leaks now and then, also without the plugin.
    CompositeType(
        "pool",
        "Pool",
        "Use `with Pool(...) as pool:`, or call pool.terminate() and pool.join().",
        ("multiprocess*.pool:__init__",),
        process_noun="Pool worker",
        thread_noun="ThreadPool worker",
        starts_worker_threads="_repopulate_pool_static",
        running=lambda pool: pool.get("_state") == "RUN",
        release=_stop_pool,
        ends_with_parent=True,
        reusable=True,
        keeps_pipes=True,
    ),
    CompositeType(
        "executor",
        "ProcessPoolExecutor",
        "Use `with ... as executor:`, or call executor.shutdown().",
        tuple(f"{module}:{method}" for module in _EXECUTOR_MODULES for method in _EXECUTOR_METHODS),
        process_noun="ProcessPoolExecutor worker",
        thread_noun="ProcessPoolExecutor thread",
        running=_executor_is_running,
        release=_stop_executor,
        reusable=True,
        keeps_pipes=True,
    ),
    _MANAGER,
    _MANAGER._replace(methods=("multiprocess*.managers:_connect",), delegate="_manager"),
    CompositeType(
        "popen",
        "Popen",
        "Use `with Popen(...) as process:`, or call process.communicate(), which closes its pipes.",
        ("subprocess:__init__",),
        plain_processes=True,
    ),
    PROCESS,
)
