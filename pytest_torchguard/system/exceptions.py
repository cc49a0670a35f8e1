"""Exceptions that are not ours: following their causes, and hearing of those that Python ignores."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from pytest_torchguard.system.patching import Call, Patches

_HOOKS = {"unraisablehook": (sys, "a finalizer"), "excepthook": (threading, "a thread")}


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and all that led to it."""
    chain = [error]
    for link in chain:
        members = getattr(link, "exceptions", ()) if type(link).__name__.endswith("ExceptionGroup") else ()
        for cause in link.__cause__, link.__context__, *members:
            if cause is not None and not any(cause is seen for seen in chain):
                chain.append(cause)
    return chain


class ErrorHooks:
    """`sys.unraisablehook` and `threading.excepthook`."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._listener: Callable[[Any, str], bool] | None = None

    def listen(self, listener: Callable[[Any, str], bool]) -> None:
        """Call `listener(hook_args, where)` first. If it returns True, the previous hook is not called."""
        self._listener = listener
        for name, (module, where) in _HOOKS.items():
            self._patches.set(module, name, self._hook(getattr(module, name), where))

    def reinstall(self, name: str) -> None:
        """Get in front of a hook that has replaced ours for a while. Whoever set that one will put ours back."""
        module, where = _HOOKS[name]
        setattr(module, name, self._hook(getattr(module, name), where))

    def _hook(self, previous: Call, where: str) -> Call:
        def hook(args: Any) -> None:
            if not (self._listener and self._listener(args, where)):
                previous(args)

        return hook
