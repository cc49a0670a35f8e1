"""Importing modules in a program that must not notice, such as one that has a `token.py` of its own.

    with PrivateImports():
        import subprocess       # always the standard one, which is then taken out of `sys.modules`

If the program's own import leads to the same file, it gets the same module back, with our patches. This module is
loaded before any of that, so it imports only what every interpreter has.
"""

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

#: Pickling our records looks up the first two. Python looks for `threading` at exit, which is where we hook in.
_NEVER_HIDDEN = "pytest_torchguard", "copyreg", "threading"


def _package_of(name: str) -> str:
    return name.partition(".")[0]


class PrivateImports:
    def __init__(self) -> None:
        #: By top-level package: its modules that are out of `sys.modules`, and the packages that they have imported.
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._imported_by: dict[str, list[str]] = {}
        self._real_loaders: dict[str, Any] = {}

    def __enter__(self) -> None:
        if sys.warnoptions:  # Python is about to import it, and `-W` may name one of the program's own classes
            __import__("warnings")
        self._before, self._path, self._import = set(sys.modules), sys.path[:], builtins.__import__
        sys.path.sort(key=lambda entry: not str(entry).startswith(os.path.dirname(os.__file__)))
        builtins.__import__ = self._record
        # Collections that we set off would bring the program's own full ones forward, and torch makes those slow.
        self._gc = __import__("gc")
        self._collects = self._gc.isenabled()
        self._gc.disable()

    def _record(
        self, name: str, globals: "Any" = None, locals: "Any" = None, fromlist: "Any" = (), level: int = 0
    ) -> "ModuleType":
        if globals and not level and sys._getframe(1).f_code.co_name == "<module>":
            self._imported_by.setdefault(_package_of(globals.get("__name__", "")), []).append(_package_of(name))
        return self._import(name, globals, locals, fromlist, level)

    def __exit__(self, *exc_info: object) -> None:
        try:
            from pytest_torchguard.system.imports import before_loading
        finally:
            sys.path[:], builtins.__import__ = self._path, self._import
            if self._collects:
                self._gc.enable()
        before_loading(self._about_to_load)
        visible = {*self._before, *_NEVER_HIDDEN}
        for name in [name for name in sys.modules if _package_of(name) not in visible]:
            self._hidden.setdefault(_package_of(name), {})[name] = sys.modules.pop(name)

    def _about_to_load(self, spec: "ModuleSpec") -> None:
        ours = getattr(self._hidden.get(spec.name, {}).get(spec.name), "__spec__", None)
        if ours and ours.origin == spec.origin:
            self._real_loaders[spec.name], spec.loader = spec.loader, self  # type: ignore[assignment]

    # A loader's methods

    def create_module(self, spec: "ModuleSpec") -> "ModuleType":
        return self._hidden[spec.name][spec.name]

    def exec_module(self, module: "Any") -> None:
        name = module.__spec__.name
        module.__spec__.loader = self._real_loaders.pop(name)
        sys.modules.update(self._hidden.pop(name))
        for each in self._imported_by.get(name, ()):
            if each in self._hidden:
                __import__(each)
