"""The state of the process itself: its variables, its folder, its signal handlers and its limits."""

import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from pytest_torchguard.kinds.state.access import Access, KeyedState, Row
from pytest_torchguard.kinds.state.values import comparable
from pytest_torchguard.masking import remember
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.tracked import Description

__tracebackhide__ = True

#: pytest sets this for each phase of each test.
_CURRENT_TEST = "PYTEST_CURRENT_TEST"
#: These tell later code how it was launched, so they are reported whoever has set them.
_LAUNCHER_VARIABLES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"),
}


class Variables(KeyedState):
    """A value may be a secret, so a setting compares only its hash."""

    def start(self) -> None:
        self._environ = environ = self.module.environ
        self._class = type(environ)
        self._at_start = dict(environ)
        #: The hash of the first value that a library has set for itself.
        self._first_use: dict[str, int] = {}
        # `update`, `pop` and the rest are MutableMapping's, and end in these two (cpython Lib/os.py).
        for name in "__setitem__", "__delitem__":
            self.context.patches.wrap(self._class, name, self._wrap_setter)

    def _wrap_setter(self, setter: Call) -> Call:
        def wrapper(environ: Any, key: str | bytes, *value: str | bytes) -> None:
            setter(environ, key, *value)
            if type(key) is not str or key != _CURRENT_TEST:
                self.context.patches.notify("state", self._was_set, environ, key, *value)

        return wrapper

    def _was_set(self, environ: Any, key: str | bytes, *value: str | bytes) -> None:
        name = os.fsdecode(environ.encodekey(key))  # it may be os.environb, and Windows has one case
        self.set_at[name] = self.context.creation()
        if value:
            remember(name, os.fsdecode(value[0]))
        if value and name not in _LAUNCHER_VARIABLES and self._is_for_itself(name, value[0], sys._getframe()):
            self._first_use.setdefault(name, hash(os.fsdecode(value[0])))

    def _is_for_itself(self, name: str, value: object, frame: FrameType) -> bool:
        """Whether a library is setting this of its own accord. `seed_everything(42)` only acts for its caller."""
        sources, only_a_default = self.context.sources, False
        while frame.f_back and (
            sources.code_origin(frame.f_code.co_filename) is CodeOrigin.PLUGIN
            or frame.f_globals.get("__name__") in ("os", "collections.abc")
        ):
            only_a_default |= frame.f_code.co_name == "setdefault"
            frame = frame.f_back
        code, origin = frame.f_code, sources.code_origin(frame.f_code.co_filename)
        if origin is CodeOrigin.USER or not _spells(frame, name):
            return False
        parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self", "cls"}
        return origin is CodeOrigin.PLATFORM or only_a_default or not parameters or _spells(frame, value)

    def touched(self) -> Iterable[tuple[str, object]]:
        names, environ = list(self.set_at), self.module.environ
        # Libraries and tests bind `os.environ` to a copy. A plain dict has no setter to patch, so all of it is read.
        if type(environ) is dict or (environ is not self._environ and type(environ) is self._class):
            self._environ = environ
            names = [name for name in {*names, *environ, *self._at_start, *self.settings} if name != _CURRENT_TEST]
        # From its first change on, a variable's setting knows its value.
        return [(name, self._at_start.pop(name, None)) for name in names] if names else ()

    def describe(self, key: Any) -> Description:
        return super().describe(key)._replace(secret=True)

    def is_first_use(self, key: str) -> bool:
        return key in self._environ and self._first_use.get(key) == hash(str(self._environ[key]))

    def access(self, key: str) -> Access:
        def restore(value: str | None) -> None:
            if value is None:
                del self._environ[key]
            else:
                self._environ[key] = value

        def wording(before: int | None, after: int | None) -> str:
            if before is None:
                return "was set and not removed"
            return f"was {'removed' if after is None else 'changed'} and not put back"

        return Access(
            lambda: self._environ.get(key), restore, lambda value: None if value is None else hash(str(value)), wording
        )


def _spells(frame: FrameType, text: object) -> bool:
    """Whether the function has this text as a literal, or names a constant that has it."""
    values: list[Any] = [*frame.f_code.co_consts, *map(frame.f_globals.get, frame.f_code.co_names)]
    values += [each for value in values if type(value) in (tuple, list, dict) for each in value]
    values += [each for value in values if type(value) is dict for each in value.values()]
    return any(type(value) is str and value == text for value in values)


def folder(module: Any) -> Access:
    def read() -> str:
        try:
            return unmocked.getcwd()
        except OSError:
            return "a folder that was deleted"

    return Access(read, os.chdir)


class SignalHandlers(KeyedState):
    def start(self) -> None:
        # `signal.signal` calls this one, even if a test has bound that by `from signal import signal`
        # (cpython Lib/signal.py).
        native = self.module._signal
        self._get = native.getsignal
        self._replaced: dict[int, object] = {}
        self.context.patches.after("state", native, "signal", self._was_set)

    def _was_set(self, previous: object, number: int, handler: object) -> None:
        self.set_at[number] = self.context.creation()
        if number not in self.settings:
            self._replaced.setdefault(number, previous)

    def touched(self) -> Iterable[tuple[int, object]]:
        return [(number, self._replaced.pop(number, None)) for number in list(self.set_at)] if self.set_at else ()

    def label(self, key: int) -> str:
        return next((str(each.name) for each in self.module.Signals if each == key), str(key))

    def access(self, key: int) -> Access:
        def plain(handler: object) -> object:
            if type(handler) is int:
                return self.module.Handlers(handler).name
            return "a native handler" if handler is None else comparable(handler)

        return Access(lambda: self._get(key), lambda handler: self.module._signal.signal(key, handler), plain)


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


ROWS = (
    Row(
        "env.*",
        "the environment variable *",
        "os",
        Variables,
        "Use monkeypatch.setenv(), or `with mock.patch.dict(os.environ):` around the code that changes it.",
        warns=False,
    ),
    Row(
        "cwd", "the current folder", "os", folder, "Use monkeypatch.chdir(), which puts it back.", "chdir", warns=False
    ),
    Row(
        "signal.*",
        "the handler of *",
        "signal",
        SignalHandlers,
        "Put it back with signal.signal(signal.*, previous).",
        warns=False,
    ),
    Row(
        "fd_limit",
        "the limit on open files",
        "resource",
        fd_limit,
        "Put it back with resource.setrlimit(RLIMIT_NOFILE, previous).",
        "setrlimit",
    ),
    Row(
        "start_method",
        "the start method",
        "multiprocessing",
        start_method,
        "Use multiprocessing.get_context(method), which changes nothing for other tests.",
        "set_start_method",
    ),
)
