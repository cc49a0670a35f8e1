"""The private names of the standard library that the plugin relies on.

If a new Python renames one, a patch or a match would find nothing, and verdicts would change in silence. So each
module is checked as it is loaded, and a missing name is reported. The import hooks try themselves, in `imports.py`.
"""

import functools
import sys
from types import FunctionType

from pytest_torchguard.system.faults import ExplainedFault
from pytest_torchguard.system.imports import Imports

_WINDOWS = sys.platform == "win32"
RELIED_ON = {
    "_winapi" if _WINDOWS else "_posixsubprocess": ("CreateProcess" if _WINDOWS else "fork_exec",),
    "concurrent.futures.process": ("ProcessPoolExecutor._shutdown_thread", "_python_exit"),
    "concurrent.futures.thread": ("ThreadPoolExecutor._shutdown", "_WorkItem.run", "_python_exit"),
    "logging": ("FileHandler._open",),
    "multiprocessing.connection": ("_ConnectionBase._handle",),
    "multiprocessing.forkserver": ("ForkServer.ensure_running",),
    "multiprocessing.managers": ("BaseManager._state", "BaseProxy._connect", "BaseProxy._manager"),
    "multiprocessing.pool": ("Pool._state", "Pool._repopulate_pool_static"),
    "multiprocessing.popen_forkserver": ("Popen._launch",),
    "multiprocessing.process": ("_children",),
    "multiprocessing.queues": ("Queue._closed", "Queue._start_thread"),
    "multiprocessing.resource_sharer": ("_ResourceSharer._start",),
    "multiprocessing.resource_tracker": ("ResourceTracker.ensure_running",),
    "multiprocessing.shared_memory": ("_winapi" if _WINDOWS else "_posixshmem.shm_open",),
    "multiprocessing.util": ("_exit_function",),
    "subprocess": ("Popen._execute_child", "Popen._get_handles", "_active"),
    "threading": ("_active", "_register_atexit", "_shutdown", "Condition._waiters"),
    "weakref": ("finalize._exitfunc",),
}


def check_private_names(imports: Imports) -> None:
    for name in RELIED_ON:
        imports.when_loaded(f"exact tracking of {name}", name, functools.partial(_check, name))


def _check(name: str, module: object) -> None:
    if missing := [path for path in RELIED_ON[name] if not _has(module, path)]:
        version = sys.version.split()[0]
        raise ExplainedFault(
            f"{name} has no {' or '.join(missing)} in Python {version}, so a leak can be missed or wrongly blamed. "
            "Look for a newer pytest-torchguard."
        )


def _has(module: object, path: str) -> bool:
    outer, _, name = path.rpartition(".")
    owner = getattr(module, outer, None) if outer else module
    if hasattr(owner, name):
        return True
    # An instance's attribute shows only in the methods that use it.
    members = vars(owner).values() if isinstance(owner, type) else ()
    return any(name in member.__code__.co_names for member in members if isinstance(member, FunctionType))
