"""Notice when an import begins and ends, so that torch is patched even if a test imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.patching import Call, Patches

CHECK = "import tracking"


class Imports:
    def __init__(self, patches: Patches, faults: Faults) -> None:
        self._patches = patches
        self._faults = faults
        self._waiting: dict[str, list[tuple[str, Callable[[Any], None]]]] = {}

    def when_loaded(self, check: str, name: str, callback: Callable[[Any], None]) -> None:
        """Call back with the module, now or as soon as someone else has imported it."""
        self._waiting.setdefault(name, []).append((check, callback))
        self._announce(name)

    def _announce(self, name: str) -> None:
        if (module := sys.modules.get(name)) is not None:
            for check, callback in self._waiting.pop(name, ()):
                self._patches.notify(check, callback, module)

    def install(self, begin: Callable[[str], Callable[[], None] | None]) -> None:
        """Call `begin(name)` before each first import, and what it returns afterwards.

        The import system takes a lock around each import. Unlike a wrapped loader, hooks on that
        lock leave no frame on the stack to shift a module's warnings or lengthen its tracebacks.
        """
        lock = sys.modules["_frozen_importlib"]._ModuleLockManager
        notify = self._patches.notify

        def wrap_enter(enter: Call) -> Call:
            def wrapper(manager: Any) -> None:
                enter(manager)
                if manager._name not in sys.modules:
                    manager._torchguard_end = notify(CHECK, begin, manager._name)

            return wrapper

        def finished(result: None, manager: Any, *exc_info: object) -> None:
            if manager._name in self._waiting:
                self._announce(manager._name)
            if end := vars(manager).pop("_torchguard_end", None):
                end()

        self._patches.after(CHECK, lock, "__exit__", finished)
        self._patches.wrap(lock, "__enter__", wrap_enter)

    def catch_up(self) -> None:
        """The fallback for an interpreter whose import lock could not be hooked."""
        if CHECK in self._faults:
            for name in list(self._waiting):
                self._announce(name)
