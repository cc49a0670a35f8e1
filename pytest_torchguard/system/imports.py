"""Notice when an import begins and ends, so that torch is patched even if a test imports it."""

import sys
from collections.abc import Callable
from typing import Any

from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.unmocked import unmocked

CHECK = "import tracking"


class Imports:
    def __init__(self, patches: Patches, faults: Faults) -> None:
        self._patches = patches
        self._faults = faults
        self._waiting: dict[str, list[tuple[str, Callable[[Any], None]]]] = {}
        self._endings: dict[tuple[str, int], Callable[[], None]] = {}

    def when_loaded(self, check: str, name: str, callback: Callable[[Any], None]) -> None:
        """Call back with the module, now or as soon as someone else has imported it."""
        self._waiting.setdefault(name, []).append((check, callback))
        self._announce(name)

    def _announce(self, name: str) -> None:
        if (module := sys.modules.get(name)) is not None:
            for check, callback in self._waiting.pop(name, ()):
                self._patches.notify(check, callback, module)

    def install(self, begin: Callable[[str], Callable[[], None] | None]) -> None:
        """Call `begin(name)` before a module is first run, and what it returns afterwards.

        The import system takes a lock, looks for the module, runs it and drops the lock. Unlike a wrapped loader,
        hooks on those steps leave no frame on the stack to shift a module's warnings or lengthen its tracebacks.
        An import that finds nothing, as libraries try on every call, begins nothing.
        """
        bootstrap = sys.modules["_frozen_importlib"]
        locks, endings = bootstrap._module_locks, self._endings

        def looked_for(spec: object, name: str, *args: object, **kwargs: object) -> None:
            if spec is not None and name in locks and name not in sys.modules and (end := begin(name)):
                endings[name, unmocked.get_ident()] = end

        def unlocked(result: None, lock: Any, *exc_info: object) -> None:
            if lock._name in self._waiting:
                self._announce(lock._name)
            if endings and (end := endings.pop((lock._name, unmocked.get_ident()), None)):
                end()

        self._patches.after(CHECK, bootstrap._ModuleLockManager, "__exit__", unlocked)
        self._patches.after(CHECK, bootstrap, "_find_spec", looked_for)

    def catch_up(self) -> None:
        """The fallback for an interpreter whose import lock could not be hooked."""
        if CHECK in self._faults:
            for name in list(self._waiting):
                self._announce(name)
