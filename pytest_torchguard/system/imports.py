"""Notice when an import begins and ends, so that torch is patched even if a test imports it."""

import functools
import importlib
import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from typing import Any

from pytest_torchguard.system.faults import ExplainedFault, Faults
from pytest_torchguard.system.patching import Call, Patches
from pytest_torchguard.system.unmocked import unmocked

_CHECK = "import tracking"
#: The standard package, and the copy of it that `datasets` uses.
MULTIPROCESSING = ("multiprocessing", "multiprocess")

End = Callable[[], None]
Begin = Callable[[str], End | None]

# Python 3.15 takes the second for a dotted name.
_LOCK_MANAGERS = "_ModuleLockManager", "_HierarchicalLockManager"
_PACKAGE, _MODULE = "_torchguard_probe", "_torchguard_probe.module"


class Imports:
    def __init__(self, patches: Patches, faults: Faults) -> None:
        self._patches = patches
        self._faults = faults
        self._waiting: dict[str, list[tuple[str, Callable[[Any], None]]]] = {}
        #: The imports that are under way, by module and thread.
        self._running: dict[tuple[str, int], tuple[ModuleSpec, End | None]] = {}
        self._begin: Begin = lambda name: None

    def when_loaded(self, check: str, name: str, callback: Callable[[Any], None]) -> None:
        """Call back with the module, now or as soon as someone else has imported it."""
        self._waiting.setdefault(name, []).append((check, callback))
        self._announce(name)

    def _announce(self, name: str) -> None:
        if (module := sys.modules.get(name)) is not None:
            for check, callback in self._waiting.pop(name, ()):
                self._patches.notify(check, callback, module)

    def install(self, begin: Begin) -> None:
        """Call `begin(name)` before a module is first run, and what it returns afterwards.

        The import system takes a lock, looks for the module, runs it and drops the lock. Unlike a wrapped loader,
        hooks on those steps leave no frame on the stack to shift a module's warnings or lengthen its tracebacks.
        An import that finds nothing, as libraries try on every call, begins nothing.
        """
        # `_find_and_load` takes these steps, and finds both by name (cpython Lib/importlib/_bootstrap.py).
        bootstrap = sys.modules["_frozen_importlib"]
        self._patches.after(
            _CHECK, bootstrap, "_find_spec", functools.partial(self._looked_for, bootstrap._module_locks)
        )
        for name in _LOCK_MANAGERS:
            if manager := getattr(bootstrap, name, None):
                self._patches.after(_CHECK, manager, "__exit__", self._unlocked)
        # Those steps are private to the interpreter, so try the hooks before relying on them.
        probe = _Probe()
        self._begin = probe.begin
        with self._faults.contained(_CHECK):
            probe.run()
        self._begin = begin

    def _looked_for(self, locks: Container[str], spec: ModuleSpec | None, name: str, *args: Any, **kwargs: Any) -> None:
        key = name, unmocked.get_ident()
        if spec and _is_to_be_loaded(locks, spec, name) and key not in self._running:
            self._running[key] = spec, self._begin(name)

    def _unlocked(self, result: None, lock: Any, *exc_info: object) -> None:
        key = lock._name, unmocked.get_ident()
        spec, end = self._running.get(key, (None, None))
        if getattr(spec, "_initializing", False):
            return  # the module is still running, and has taken its own lock again to import a part of itself
        self._running.pop(key, None)
        if lock._name in self._waiting:
            self._announce(lock._name)
        if end:
            end()

    def catch_up(self) -> None:
        """The fallback for an interpreter whose import lock could not be hooked."""
        if _CHECK in self._faults:
            for name in list(self._waiting):
                self._announce(name)


def before_loading(listener: Callable[[ModuleSpec], None]) -> None:
    """Call it with the spec of each module that is about to be loaded, for good, and in forks too."""
    bootstrap = sys.modules["_frozen_importlib"]

    def wrap(find_spec: Call) -> Call:
        def wrapper(name: str, *args: Any, **kwargs: Any) -> Any:
            spec = find_spec(name, *args, **kwargs)
            if _is_to_be_loaded(bootstrap._module_locks, spec, name):
                listener(spec)
            return spec

        return wrapper

    Patches(Faults()).wrap(bootstrap, "_find_spec", wrap)


def _is_to_be_loaded(locks: Container[str], spec: ModuleSpec | None, name: str) -> bool:
    """Not for a reload, nor for `importlib.util.find_spec`, which takes no lock."""
    return spec is not None and name in locks and name not in sys.modules


class _Probe:
    """The finder and loader of two empty modules, whose import shows whether the hooks work."""

    def __init__(self) -> None:
        self._steps: list[tuple[str, str]] = []

    def run(self) -> None:
        sys.meta_path.insert(0, self)
        try:
            importlib.import_module(_MODULE)
        finally:
            sys.meta_path.remove(self)
            for name in _PACKAGE, _MODULE:
                sys.modules.pop(name, None)
        if self._steps != [(step, name) for name in (_PACKAGE, _MODULE) for step in ("begin", "run", "end")]:
            raise ExplainedFault(
                "this Python imports modules in a way that the plugin does not know, "
                "so a leak can be missed in a test that imports a module for the first time"
            )

    def begin(self, name: str) -> End | None:
        if name not in (_PACKAGE, _MODULE):
            return None  # another thread's import
        self._steps.append(("begin", name))
        return lambda: self._steps.append(("end", name))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in (_PACKAGE, _MODULE) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        self._steps.append(("run", module.__name__))
