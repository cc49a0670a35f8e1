"""Custom operators and kernels. Each stays registered for as long as its `torch.library.Library` lives."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from pytest_torchguard.kinds.state.access import caller
from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.tracking.context import TrackerContext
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

    def __init__(self, library: Any, description: Description, creation: Creation) -> None:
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


class Operators:
    def __init__(self, module: Any, description: Description, context: TrackerContext) -> None:
        self._description = description
        self._context = context
        self._new: list[Tracked] = []
        #: Those of the owners that are still running.
        self._open: list[Registration] = []
        for method in "define", "impl":
            context.patches.wrap(module.Library, method, self._wrap)

    def _wrap(self, method: Call) -> Call:
        def wrapper(library: Any, *args: Any, **kwargs: Any) -> Any:
            result = forward(method, library, *args, **kwargs)  # it may warn
            operator = args[0] if args else kwargs.get("schema", kwargs.get("op_name"))
            self._context.patches.notify("state", self._record, library, operator, method.__name__ == "define")
            return result

        return wrapper

    def _record(self, library: Any, operator: Any, defines: bool) -> None:
        if self._context.current.owner.type not in ("test", "fixture"):
            return  # torch registers thousands as it is imported
        creation = self._context.creation()
        if caller(creation, self._context, *_HELPERS)[0] is not CodeOrigin.USER:
            return  # a library registers its own on first use
        name = operator.partition("(")[0].strip() if isinstance(operator, str) else operator.name()
        name = f"{library.ns}::{name.rpartition('::')[2]}"
        own = [each for each in self._open if each.creation.scope is creation.scope and each.alive()]
        if not defines and any(name in each.operators for each in own if each.defines):
            return  # it goes with its operator
        registration = next((each for each in own if each.library() is library), None)
        if registration is None:
            registration = Registration(library, self._description, creation)
            self._open.append(registration)
            self._new.append(registration)
        registration.operators.append(name)
        registration.defines |= defines

    def poll(self, scope: OwnerScope) -> list[Tracked]:
        if not self._open:
            return []
        self._open = [each for each in self._open if each.creation.scope.open]
        new, self._new = self._new, []
        return new
