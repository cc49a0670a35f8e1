"""The configuration of dynamo, inductor and their kin. Each is a module with hundreds of options."""

import functools
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from pytest_torchguard.kinds.state.access import Access, KeyedState, caller
from pytest_torchguard.kinds.state.values import changed_briefly, comparable, copied
from pytest_torchguard.system.patching import Call, forward

__tracebackhide__ = True

#: These only pass a caller's change on, as `config.patch()` does.
_HELPERS = ("site-packages/torch/utils/_config_module.py", "site-packages/torch/_dynamo/config_utils.py", "stdlib/")


class Options(KeyedState):
    """To read them all would take too long, so this follows the setter, and looks at what can change in place."""

    def start(self) -> None:
        # The public getter may warn, import a module, or store a copy of the default.
        self._entries: dict[str, Any] = self.module._config
        self._unset = getattr(sys.modules.get("torch.utils._config_module"), "_UNSET_SENTINEL", object())
        self._last = {name: copied(self._read(name)) for name in self._entries}
        self._mutable = [name for name, value in self._last.items() if type(value) in (list, dict, set)]
        self._stored_getters = list(map(self._getter_of_stored, self._mutable))
        self._stored: list[object] = []
        # Each such module has its own class, and `patch()` sets through it (pytorch torch/utils/_config_module.py).
        self.context.patches.wrap(type(self.module), "__setattr__", self._wrap_setter)

    def _getter_of_stored(self, name: str) -> Callable[[], object]:
        entry = self._entries[name]
        if not hasattr(entry, "user_override"):  # before torch 2.6, the entry is the value
            return functools.partial(self._entries.get, name)
        if type(entry.user_override) is ContextVar:
            return entry.user_override.get
        return functools.partial(getattr, entry, "user_override")

    def _read(self, name: str) -> object:
        entry, value = self._entries[name], self._getter_of_stored(name)()
        if value is self._unset:
            value = getattr(entry, "env_value_default", self._unset)
        return entry.default if value is self._unset else value

    def _wrap_setter(self, setter: Call) -> Call:
        def wrapper(module: object, name: str, value: object) -> None:
            forward(setter, module, name, value)  # it may warn that the option is deprecated
            if name in self._last:
                self.context.patches.notify("state", self._was_set, name)

        return wrapper

    def _was_set(self, name: str) -> None:
        self.set_at[name] = self.context.creation()

    def touched(self) -> Iterable[tuple[str, object]]:
        stored = [get() for get in self._stored_getters]
        if stored == self._stored and not self.set_at:
            return ()
        self._stored = copied(stored)
        last, read = self._last, self._read
        names = {*self.set_at, *(name for name in self._mutable if read(name) != last[name])}
        touched = [(name, last[name]) for name in sorted(names)]
        last.update((name, copied(read(name))) for name in names)
        return touched

    def is_first_use(self, key: str) -> bool:
        if (creation := self.set_at.get(key)) is None:
            return key.rpartition(".")[2].startswith("_")  # torch keeps notes for itself in its private options
        return caller(creation, self.context, *_HELPERS)[1].startswith("site-packages/torch/")

    def access(self, key: str) -> Access:
        return Access(
            lambda: self._read(key), lambda value: setattr(self.module, key, value), comparable, changed_briefly
        )
