"""Inside a replay: what has been replaced in `sys.modules`, or on any library's module or class."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from pytest_torchguard.heap.handles import attributes, class_attributes, is_a, module_of, name_of
from pytest_torchguard.order.changes import COMMON, EVERYWHERE, IF_USED, Change, Ranks
from pytest_torchguard.order.values import MISSING, in_words, named, value_of
from pytest_torchguard.system.patching import unpatched
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles


def _members(owner: Any) -> dict[str, Any]:
    return dict(class_attributes(owner) if is_a(owner, type) else attributes(owner))


def _replaced(before: dict[str, object], after: dict[str, object]) -> dict[str, tuple[object, object]]:
    pairs = ((name, before.get(name, MISSING), after.get(name, MISSING)) for name in {**before, **after})
    return {name: (old, new) for name, old, new in pairs if old is not new}


def _change(path: str, name: str, old: object, new: object, ranks: Ranks) -> Iterator[Change]:
    before, after = (MISSING if each is MISSING else value_of(each) for each in (old, new))
    if before != after:
        yield Change(path, in_words(before, after), (name,), ranks)


class Replacements:
    """It only copies each namespace, which is quick enough for all of torch."""

    def __init__(self, sources: SourceFiles) -> None:
        self._sources = sources
        #: What `sys.modules` is compared with.
        self.modules: dict[str, object] = dict(sys.modules)
        #: What imports have added to `sys.modules` since then, as opposed to what a test has put there.
        self.imported: set[str] = set()
        #: By its path, each module and class with a copy of its attributes.
        self._copies: dict[str, tuple[object, dict[str, object]]] = {}

    def add_library(self, name: str, module: ModuleType) -> None:
        self._copies[name] = module, (members := _members(module))
        for variable, value in members.items():
            if is_a(value, type) and module_of(value) == name:
                self._copies[f"{name}.{variable}"] = value, _members(value)

    def changes(self) -> Iterator[Change]:
        yield from _running_patches()
        yield from self._in_sys_modules()
        for path, (owner, before) in self._copies.items():
            replaced = _replaced(before, _members(owner))
            for step, _ in named(replaced):
                old, new = replaced[step.name]
                is_a_new_submodule = old is MISSING and is_a(new, ModuleType)
                if not (step.is_private or is_a_new_submodule or self._is_our_patch(new)):
                    is_a_patch = callable(old) or is_a(old, ModuleType)
                    yield from _change(path + step.text, step.name, old, new, EVERYWHERE if is_a_patch else IF_USED)

    def _is_our_patch(self, value: object) -> bool:
        if type(value) is FunctionType:
            return self._sources.code_origin(value.__code__.co_filename) is CodeOrigin.PLUGIN
        return unpatched(value) is not value

    def _in_sys_modules(self) -> Iterator[Change]:
        replaced = _replaced(self.modules, dict(sys.modules))
        for name, (old, new) in replaced.items():
            if name.rpartition(".")[0] not in replaced:  # else its package stands for it
                was_imported = old is MISSING and is_a(new, ModuleType) and name in self.imported
                yield from _change(f"sys.modules[{name!r}]", name, old, new, COMMON if was_imported else EVERYWHERE)


def _running_patches() -> Iterator[Change]:
    """`start()` lists a patch here, and `stop()` removes it (cpython Lib/unittest/mock.py)."""
    for module in "unittest.mock", "mock.mock":
        for patch in getattr(attributes(sys.modules.get(module)).get("_patch"), "_active_patches", ()):
            if (target := vars(patch).get("target")) is not None:
                path, text = f"{_path_of(target)}.{patch.attribute}", "replaced by a patch that was never stopped"
                yield Change(path, text, (patch.attribute,), EVERYWHERE)


def _path_of(target: Any) -> str:
    if is_a(target, ModuleType):
        return str(attributes(target).get("__name__"))
    return f"{module_of(target)}.{name_of(target)}" if is_a(target, type) else f"<{name_of(type(target))}>"
