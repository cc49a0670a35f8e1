"""Every patch goes through here, so that it can be undone and behaves like what it replaces."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from pytest_torchguard.system.faults import Faults

__tracebackhide__ = True

Call = Callable[..., Any]
_INHERITED = object()


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Passes for the builtin that it replaces.

    A plain function would bind as a method when stored on a class, drop out of
    `os.supports_dir_fd`, and not pickle.
    """

    original: Call
    import_name: str

    def __get__(self, instance: object, owner: type | None = None) -> _Builtin:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce_ex__(self, protocol: object) -> tuple[Call, tuple[str]]:
        import pkgutil

        return pkgutil.resolve_name, (self.import_name,)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType


def unpatched(builtin: Call) -> Call:
    return builtin.original if type(builtin) is _Builtin else builtin


class Patches:
    def __init__(self, faults: Faults) -> None:
        #: False in a forked child and after `undo`. A wrapper that someone still holds then only forwards.
        self.active = True
        self._faults = faults
        self._made: list[tuple[Any, str, object, object]] = []
        if hasattr(os, "register_at_fork"):
            me = weakref.ref(self)  # a fork handler can't be unregistered, so it must not keep us alive

            def deactivate() -> None:
                if patches := me():
                    patches.active = False

            os.register_at_fork(after_in_child=deactivate)

    def set(self, target: Any, name: str, value: object) -> None:
        self._made.append((target, name, getattr(target, "__dict__", {}).get(name, _INHERITED), value))
        setattr(target, name, value)

    def wrap(self, target: Any, name: str, make_wrapper: Callable[[Call], Call]) -> None:
        """Replace a function or method, if this platform and version have it."""
        original = getattr(target, name, None)
        if original is None:
            return
        wrapper: Any = functools.wraps(original)(make_wrapper(original))
        if isinstance(original, BuiltinFunctionType):
            wrapper = _Builtin(wrapper)
            wrapper.original = original
            module = isinstance(target, ModuleType)
            prefix = f"{target.__name__}:" if module else f"{target.__module__}:{target.__qualname__}."
            wrapper.import_name = prefix + name
        self.set(target, name, wrapper)

    def after(self, check: str, target: Any, name: str, observer: Call) -> None:
        """Call `observer(result, *args, **kwargs)` after each call that succeeds."""

        def make_wrapper(original: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self.notify(check, observer, result, *args, **kwargs)
                return result

            return wrapper

        self.wrap(target, name, make_wrapper)

    def notify(self, check: str, observer: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Run a wrapper's own part, so that its faults never reach the caller."""
        if self.active and check not in self._faults:
            try:
                return observer(*args, **kwargs)
            except Exception as error:
                self._faults.record(check, error)
        return None

    def undo(self) -> None:
        self.active = False
        while self._made:
            target, name, original, ours = self._made.pop()
            if vars(target).get(name) is not ours:
                continue  # someone has wrapped or replaced ours, and may still call it
            if original is _INHERITED:
                delattr(target, name)
            else:
                setattr(target, name, original)


_FORWARD = compile("call(*args, **kwargs)", "", "eval")


def forward(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Make a wrapper's call seem to come from its caller, so that a warning names that line and not ours."""
    frame = sys._getframe(1).f_back
    if frame is None:  # called straight from C, as by atexit
        return call(*args, **kwargs)
    place = frame.f_code
    code = _FORWARD.replace(co_filename=place.co_filename, co_name=place.co_name, co_firstlineno=frame.f_lineno or 1)
    return eval(code, frame.f_globals, {"call": call, "args": args, "kwargs": kwargs, "__tracebackhide__": 1})
