"""Every patch goes through here, so that it can be undone and behaves like what it replaces."""

from __future__ import annotations

import copyreg
import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from pytest_torchguard.system.faults import Faults, came_from_signal_handler

__tracebackhide__ = True

Call = Callable[..., Any]
_INHERITED = object()


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Passes for the builtin that it replaces.

    A plain function would bind as a method when stored on a class, drop out of
    `os.supports_dir_fd`, and not pickle.
    """

    original: Call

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

    def __reduce_ex__(self, protocol: object) -> Any:
        return _pickle_as(self, self.original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType


#: What pickling has put into a module for a while, with what belongs there.
_displaced: dict[tuple[ModuleType, str], object] = {}


def _home_of(builtin: Call) -> ModuleType | None:
    """The module in which pickle looks it up: `posix` for `os.open`."""
    return sys.modules.get(builtin.__module__)


def _pickle_as(function: Call, builtin: Call) -> Any:
    """Give a builtin and its replacement the bytes that the builtin has in any other process.

    Those bytes are only its name, and pickle insists that the name leads to the very object. So we make it do that.
    """
    home, name = _home_of(builtin), builtin.__reduce__()
    present = vars(home).get(name) if home and isinstance(name, str) else None
    if home and isinstance(name, str) and present is not function and unpatched(present) is builtin:
        copyreg.pickle(BuiltinFunctionType, _pickle_builtin)
        _displaced.setdefault((home, name), present)
        setattr(home, name, function)
    return name


def _pickle_builtin(builtin: Call) -> Any:
    return _pickle_as(builtin, builtin)


def put_back_after_pickling() -> None:
    while _displaced:
        (home, name), function = _displaced.popitem()
        if unpatched(vars(home).get(name)) is unpatched(function):  # else a test has mocked it meanwhile
            setattr(home, name, function)


def unpatched(builtin: Any) -> Any:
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
        """Replace a function or method, if this platform and version have it.

        pytest hides the wrapper's frame. A traceback that is formatted by hand, as a pool's is, shows it.
        """
        original = getattr(target, name, None)
        if original is None or hasattr(original, "assert_called"):  # a guarded fork may have inherited a test's mock
            return
        wrapper: Any = functools.wraps(original)(make_wrapper(original))
        if isinstance(original, BuiltinFunctionType):
            wrapper = _Builtin(wrapper)
            wrapper.original = unpatched(original)  # a guarded fork wraps the wrappers that it has inherited
            if _home_of(original) is target:
                copyreg.pickle(BuiltinFunctionType, _pickle_builtin)
        self.set(target, name, wrapper)

    def before(self, check: str, target: Any, name: str, observer: Call) -> None:
        """Call `observer(*args, **kwargs)` before each call. It must take even arguments that the call will refuse."""

        def make_wrapper(original: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                self.notify(check, observer, *args, **kwargs)
                return original(*args, **kwargs)

            return wrapper

        self.wrap(target, name, make_wrapper)

    def after(self, check: str, target: Any, name: str, observer: Call, undo: Call | None = None) -> None:
        """Call `observer(result, *args, **kwargs)` after each call that succeeds.

        If a signal handler raises meanwhile, the caller never gets the result, so `undo(result)` releases it.
        """

        def make_wrapper(original: Call) -> Call:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                try:
                    self.notify(check, observer, result, *args, **kwargs)
                except BaseException:
                    if undo:
                        undo(result)
                    raise
                return result

            return wrapper

        self.wrap(target, name, make_wrapper)

    def notify(self, check: str, observer: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Like `observe`, while the patches are active."""
        return self.observe(check, observer, *args, **kwargs) if self.active else None

    def observe(self, check: str, observer: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Run a wrapper's own part, so that its faults never reach the caller, and the caller's own errors do."""
        try:
            return None if check in self._faults else observer(*args, **kwargs)
        except RecursionError:
            pass  # the caller has used up the stack, and the next poll finds what we miss
        except Exception as error:
            if came_from_signal_handler(error):
                raise
            self._faults.record(check, error)
        return None

    def undo(self) -> None:
        self.active = False
        put_back_after_pickling()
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
