"""Exceptions that are not ours: following their causes, and hearing of those that Python ignores."""

import contextlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_torchguard.system.patching import Call, Patches

_HOOKS = {"unraisablehook": (sys, "a finalizer"), "excepthook": (threading, "a thread")}
_MAY_BE_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and all that led to it."""
    chain = [error]
    for link in chain:
        members = getattr(link, "exceptions", ()) if type(link).__name__.endswith("ExceptionGroup") else ()
        for cause in link.__cause__, link.__context__, *members:
            if cause is not None and not any(cause is seen for seen in chain):
                chain.append(cause)
    return chain


def clear_locals(error: BaseException) -> None:
    """Let go of the local variables that an error's traceback keeps. Its text stays whole."""
    for link in chain_of(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            clear_frame(frame)


def clear_frame(frame: FrameType) -> bool:
    """Returns whether it could be cleared."""
    if not frame.f_code.co_flags & _MAY_BE_SUSPENDED:  # clearing a generator's frame would close it
        with contextlib.suppress(RuntimeError):  # the frame is still running
            frame.clear()
            frame.f_locals  # noqa: B018  (before Python 3.13, this empties a cached copy)
            return True
    return False


class ErrorHooks:
    """`sys.unraisablehook` and `threading.excepthook`."""

    def __init__(self, patches: Patches, is_checking: Callable[[], bool]) -> None:
        self._is_checking = is_checking
        self._listener: Callable[[Any, str], bool] | None = None
        # Python looks both hooks up for each error (cpython Python/errors.c, Lib/threading.py).
        for name, (module, where) in _HOOKS.items():
            patches.set(module, name, self._hook(getattr(module, name), where))

    def listen(self, listener: Callable[[Any, str], bool]) -> None:
        """Call `listener(hook_args, where)` first. If it returns True, the previous hook is not called."""
        self._listener = listener

    def reinstall(self, name: str) -> None:
        """Get in front of a hook that has replaced ours for a while. Whoever set that one will put ours back."""
        module, where = _HOOKS[name]
        setattr(module, name, self._hook(getattr(module, name), where))

    def _hook(self, previous: Call, where: str) -> Call:
        def hook(args: Any) -> None:
            if not (self._listener and self._listener(args, where)):
                previous(args)
                if self._is_checking() and args.exc_value is not None:
                    clear_locals(args.exc_value)  # pytest keeps the error, and with it the object that was dying

        return hook
