"""The state of the process itself: its variables, its folder, its signal handlers and its limits."""

import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from pytest_torchguard.kinds.state.access import Access, Family, Snapshot
from pytest_torchguard.system.patching import unpatched
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.tracking.tracked import Description
from pytest_torchguard.tracking.values import comparable

#: pytest sets this for each phase of each test.
_CURRENT_TEST = "PYTEST_CURRENT_TEST"
#: These tell later code how it was launched, so they are reported whoever has set them.
_LAUNCHER_VARIABLES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"),
}


class Variables(Family):
    """A value may be a secret, so only its hash is remembered."""

    def start(self) -> None:
        self._environ = environ = self.module.environ
        # The public mapping decodes every entry on each look, which takes twenty times as long.
        self._data: dict[Any, object] = environ._data
        self._current_test = environ.encodekey(_CURRENT_TEST)
        self._snapshot = Snapshot(self._entries())
        #: The hash of the first value that a library has set for itself.
        self._first_use: dict[Any, int] = {}
        self.context.patches.after("state", type(environ), "__setitem__", self._was_set)
        self.context.patches.after("state", type(environ), "__delitem__", self._was_set)

    def _entries(self) -> dict[Any, object]:
        entries = self._data.copy()
        entries.pop(self._current_test, None)
        return entries

    def _was_set(self, result: None, environ: Any, name: Any, *value: object) -> None:
        if name == _CURRENT_TEST:
            return
        key = environ.encodekey(name)
        self.set_at[key] = self.context.creation()
        if value and name not in _LAUNCHER_VARIABLES and self._is_own_variable(name, sys._getframe()):
            self._first_use.setdefault(key, hash(self._data.get(key)))

    def _is_own_variable(self, name: str, frame: FrameType) -> bool:
        """Whether a library is setting a variable whose name is in its own source, and not one that it was given."""
        sources = self.context.sources
        while frame.f_back and (
            sources.code_origin(frame.f_code.co_filename) is CodeOrigin.PLUGIN
            or frame.f_globals.get("__name__") in ("os", "collections.abc")
        ):
            frame = frame.f_back
        if sources.code_origin(frame.f_code.co_filename) is CodeOrigin.USER:
            return False
        return _spells(name, [*frame.f_code.co_consts, *map(frame.f_globals.get, frame.f_code.co_names)])

    def touched(self) -> Iterable[tuple[Any, object]]:
        return self._snapshot.update(self._entries())

    def label(self, key: Any) -> str:
        return str(self._environ.decodekey(key))

    def describe(self, key: Any) -> Description:
        return super().describe(key)._replace(secret=True)

    def is_first_use(self, key: Any) -> bool:
        return key in self._data and self._first_use.get(key) == hash(self._data[key])

    def access(self, key: Any) -> Access:
        environ, name = self._environ, self.label(key)

        def restore(value: object) -> None:
            if value is None:
                del environ[name]
            else:
                environ[name] = environ.decodevalue(value)

        def wording(before: int | None, after: int | None) -> str:
            if before is None:
                return "was set and not removed"
            return f"was {'removed' if after is None else 'changed'} and not put back"

        return Access(
            lambda: self._data.get(key), restore, lambda value: None if value is None else hash(value), wording
        )


def _spells(name: str, constants: Iterable[object]) -> bool:
    texts = (each for value in constants for each in (value if type(value) in (tuple, list, dict) else [value]))  # type: ignore[attr-defined]
    return any(type(text) is str and text == name for text in texts)


def folder(module: Any) -> Access:
    getcwd = unpatched(os.getcwd)

    def read() -> str:
        try:
            return str(getcwd())
        except OSError:
            return "a folder that was deleted"

    return Access(read, os.chdir)


class SignalHandlers(Family):
    def start(self) -> None:
        signal = self.module
        # The public functions convert each handler to an enum, which takes twenty times as long.
        self._get, self._set = signal._signal.getsignal, signal._signal.signal
        self._numbers = sorted(map(int, signal.valid_signals() & set(signal.Signals)))
        self._snapshot = Snapshot(self._entries())
        self.context.patches.after("state", signal, "signal", self._was_set)

    def _entries(self) -> dict[int, object]:
        return dict(zip(self._numbers, map(self._get, self._numbers), strict=True))

    def _was_set(self, previous: object, signalnum: int, handler: object) -> None:
        self.set_at[int(signalnum)] = self.context.creation()

    def touched(self) -> Iterable[tuple[int, object]]:
        return self._snapshot.update(self._entries())

    def label(self, key: int) -> str:
        return str(self.module.Signals(key).name)

    def access(self, key: int) -> Access:
        def plain(handler: object) -> object:
            if type(handler) is int:
                return self.module.Handlers(handler).name
            return "a native handler" if handler is None else comparable(handler)

        return Access(lambda: self._get(key), lambda handler: self._set(key, handler), plain)


def fd_limit(resource: Any) -> Access:
    get, put, which = resource.getrlimit, resource.setrlimit, resource.RLIMIT_NOFILE
    return Access(lambda: get(which)[0], lambda soft: put(which, (soft, get(which)[1])))


def start_method(multiprocessing: Any) -> Access:
    context = multiprocessing.context._default_context

    def restore(method: str | None) -> None:
        context.set_start_method(method, force=True)

    # Unset means the default. It is restored as unset, so that a later set_start_method() needs no `force`.
    return Access(
        lambda: context.get_start_method(allow_none=True),
        restore,
        lambda method: method or context._default_context._name,
    )
