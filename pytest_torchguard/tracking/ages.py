"""Which objects are older than the running test? Python keeps no record of that, so some are noted as they appear."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from pytest_torchguard.heap.handles import attributes, class_attributes, is_a, is_native, mro_of, native_handle
from pytest_torchguard.heap.tensors import all_storages
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.tracking.tracked import UNOWNED, OwnerScope

#: How far from a module's globals its objects are noted, and how many items of each container.
_DEPTH, _WIDTH = 4, 100
_REDUCTIONS = "torch.multiprocessing.reductions"
_NOTHING_TO_NOTE = frozenset(map(id, (FunctionType, ModuleType, str, bytes, int, float, bool, type(None))))


class Ages:
    def __init__(
        self, patches: Patches, imports: Imports, sources: SourceFiles, running: Callable[[], OwnerScope]
    ) -> None:
        self._patches = patches
        self._imports = imports
        self._sources = sources
        self._running = running
        self._watched: list[type] = []
        #: By id: a weak reference to each object, and the scope that made it.
        self._makers: dict[int, tuple[weakref.ref[Any], OwnerScope]] = {}
        #: By address. A weak reference keeps that address from being used again.
        self._storages: dict[int, object] = {}
        #: The handles of the native objects that are known not to be new.
        self.native_objects: set[Hashable] = set()

    def watch(self, check: str, module: str, name: str) -> None:
        """Note who makes each instance of a class that opens or starts its parts only when they are needed."""

        def made(result: None, instance: object, /, *args: object, **kwargs: object) -> None:
            self._note(instance, self._running())

        def patch(loaded: Any) -> None:
            self._watched.append(cls := getattr(loaded, name))
            self._patches.after(check, cls, "__init__", made)

        self._imports.when_loaded(check, module, patch)

    def _note(self, instance: object, scope: OwnerScope) -> None:
        key, makers = id(instance), self._makers
        with contextlib.suppress(TypeError):  # it takes no weak reference
            makers.setdefault(key, (weakref.ref(instance, lambda ref: makers.pop(key, None)), scope))

    def note_collection(self) -> None:
        """All that exists now is older than any test."""
        for module in list(sys.modules.values()):
            self._note_globals(module)
        if _REDUCTIONS in sys.modules:
            self._note_storages(gc.get_objects())

    def note_import(self, name: str) -> None:
        """A test has set this import off, and it has just ended."""
        objects = self._note_globals(sys.modules.get(name))
        if objects and _REDUCTIONS in sys.modules:
            self._note_storages(objects)

    def _note_globals(self, module: object) -> list[object]:
        members = attributes(module)
        if type(file := members.get("__file__")) is not str or self._sources.code_origin(file) is not CodeOrigin.USER:
            return []
        met: dict[int, object] = {}
        level = [value for name, value in list(members.items()) if not str(name).startswith(("__", "@"))]
        for _ in range(_DEPTH):
            new = {id(each): each for each in level if id(type(each)) not in _NOTHING_TO_NOTE and id(each) not in met}
            met |= new
            level = [inner for key, each in new.items() if key not in self._makers for inner in _inside(each, members)]
        classes = {id(type(each)): type(each) for each in met.values()}
        native = {key for key, cls in classes.items() if is_native(cls)}
        self.native_objects.update(native_handle(each) for each in met.values() if id(type(each)) in native)
        for each in met.values():
            if _may_be_noted(each):
                self._note(each, UNOWNED)
        return list(met.values())

    def _note_storages(self, objects: list[object]) -> None:
        weak = sys.modules[_REDUCTIONS].StorageWeakRef
        self._storages |= {storage._cdata: weak(storage) for storage in all_storages(objects)}

    def maker_of(self, instance: object) -> OwnerScope | None:
        """None if that is not known."""
        if noted := self._makers.get(id(instance)):
            return noted[1]
        return UNOWNED if self.is_watched(instance) else None  # a conftest has made it, before tracking began

    def is_watched(self, instance: object) -> bool:
        return any(is_a(instance, cls) for cls in self._watched)

    def older_than(self, scope: OwnerScope) -> Iterator[object]:
        """Of those that have been noted."""
        makers = list(self._makers.values())
        return (each for ref, maker in makers if maker.comes_before(scope) and (each := ref()) is not None)

    def is_from_an_import(self, storage: Any) -> bool:
        return storage._cdata in self._storages


def _inside(item: Any, module: dict[str, object]) -> Iterable[object]:
    if is_a(item, type):
        members = class_attributes(item)
        return list(members.values()) if members.get("__module__") == module.get("__name__") else ()
    for cls, items in (dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__):
        if is_a(item, cls):
            return list(itertools.islice(items(item), _WIDTH))
    return list(itertools.islice(attributes(item).values(), _WIDTH))


def _may_be_noted(item: object) -> bool:
    """torch refuses to swap a tensor that has a weak reference, and NumPy to resize such an array."""
    bases = mro_of(type(item))
    return not (is_a(item, type) or any("__array_priority__" in class_attributes(base) for base in bases))
