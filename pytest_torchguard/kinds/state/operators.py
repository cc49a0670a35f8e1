"""Custom operators and kernels. Each stays registered for as long as its `torch.library.Library` lives."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from pytest_torchguard.kinds.state.access import caller
from pytest_torchguard.model import Owner
from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Creation, Description, OwnerScope, Tracked

__tracebackhide__ = True

#: These only pass a caller's registration on.
_HELPERS = (
    *("site-packages/torch/library.py", "site-packages/torch/_library/", "site-packages/torch/_custom_op"),
    "stdlib/",
)


class Registration(Tracked):
    """What one owner has registered in one Library."""

    kind = "state"

    def __init__(self, tracker: Operators, library: Any, description: Description, creation: Creation) -> None:
        self._tracker = tracker
        self.library = weakref.ref(library)
        self.namespace: str = library.ns
        self.creation = creation
        self.operators: list[str] = []
        #: Whether it defines them. Otherwise it gives kernels to the operators of others.
        self.defines = False
        self._description = description

    def alive(self) -> bool:
        return getattr(self.library(), "m", None) is not None

    def handles(self) -> Iterable[Hashable]:
        return [id(self.library())]

    def describe(self) -> Description:
        names = list(dict.fromkeys(self.operators))
        name = self._description.name.replace("*", names[0])
        noun = self._description.noun if self.defines else "a kernel for"
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        summary = f"{noun} {names[0]}{others} was registered and not removed"
        return self._description._replace(name=name, subject=name, summary=summary)

    def after_exit(self) -> None:
        return None

    def release(self) -> str:
        self._tracker.destroy(self)
        return "removed it"


class Operators:
    def __init__(self, module: Any, description: Description, context: TrackerContext) -> None:
        self._description = description
        self._context = context
        #: Those of the owners that are still running.
        self._open: list[Registration] = []
        #: The libraries that tests and fixtures have made. Only clean-up needs to know.
        self._made_by: weakref.WeakKeyDictionary[Any, Owner] = weakref.WeakKeyDictionary()
        # `custom_op` and the decorators all register through a Library (pytorch torch/library.py).
        for method in "define", "impl":
            context.patches.wrap(module.Library, method, self._wrap)
        if context.options.cleanup:
            context.patches.wrap(module.Library, "__init__", self._wrap_init)

    def _wrap_init(self, init: Call) -> Call:
        def wrapper(library: Any, *args: Any, **kwargs: Any) -> None:
            forward(init, library, *args, **kwargs)  # it notes its caller's line
            self._context.patches.notify("state", self._record_library, library)

        return wrapper

    def _record_library(self, library: Any) -> None:
        if creation := self._call_from_the_project():
            self._made_by[library] = creation.scope.owner

    def _call_from_the_project(self) -> Creation | None:
        """None for what torch or a library registers as it is imported, or on first use."""
        if self._context.current.owner.type not in ("test", "fixture"):
            return None
        creation = self._context.creation()
        return creation if caller(creation, self._context, *_HELPERS)[0] is CodeOrigin.USER else None

    def _wrap(self, method: Call) -> Call:
        def wrapper(library: Any, *args: Any, **kwargs: Any) -> Any:
            result = forward(method, library, *args, **kwargs)  # it may warn
            operator = args[0] if args else kwargs.get("schema", kwargs.get("op_name"))
            self._context.patches.notify("state", self._record, library, operator, method.__name__ == "define")
            return result

        return wrapper

    def _record(self, library: Any, operator: Any, defines: bool) -> None:
        if (creation := self._call_from_the_project()) is None:
            return
        name = operator.partition("(")[0].strip() if isinstance(operator, str) else operator.name()
        name = f"{library.ns}::{name.rpartition('::')[2]}"
        own = [each for each in self._open if each.creation.scope is creation.scope and each.alive()]
        if not defines and any(name in each.operators for each in own if each.defines):
            return  # it goes with its operator
        registration = next((each for each in own if each.library() is library), None)
        if registration is None:
            registration = Registration(self, library, self._description, creation)
            self._open.append(registration)
            self._context.add(registration)
        registration.operators.append(name)
        registration.defines |= defines

    def destroy(self, registration: Registration) -> None:
        library: Any = registration.library()
        owner, namespace = registration.creation.scope.owner, registration.namespace
        if self._made_by.get(library) != owner:
            raise NotReleased("it can only go with its Library, which someone else has made")
        if not hasattr(library, "_destroy"):
            raise NotReleased("this version of torch can't remove an operator")
        library._destroy()
        # torch.library.impl() and register_fake() put each kernel into a Library of its own.
        if not any(each.namespace == namespace and each.alive() for each in self._open):
            for other, made_by in list(self._made_by.items()):
                if made_by == owner and other.ns == namespace:
                    other._destroy()

    def poll(self, scope: OwnerScope) -> list[Tracked]:
        if self._open:
            self._open = [each for each in self._open if each.creation.scope.open]
        return []
