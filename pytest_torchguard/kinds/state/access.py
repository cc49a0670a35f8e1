"""What a row of the table has to provide: the access to one value, or to many values by their keys."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_torchguard.kinds.state.settings import Setting, changed_from_to
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import UNOWNED, Creation, Description, OwnerScope, Tracked

if TYPE_CHECKING:
    from pytest_torchguard.kinds.state.operators import Operators


class Access(NamedTuple):
    """How to read one value and put it back. The fields are those of `Setting`."""

    read: Callable[[], Any]
    restore: Callable[[Any], object] | None = None
    plain: Callable[[Any], object] = lambda value: value
    wording: Callable[[Any, Any], str] = changed_from_to
    note_reason: Callable[[Any, Any], str] = lambda before, after: ""

    def setting(self, description: Description, initial: object, *, strict: bool = False) -> Setting:
        return Setting("state", description, initial=initial, strict=strict, **self._asdict())


class Row(NamedTuple):
    #: What a `state:NAME` rule matches. In a row for many values, `*` stands for the name of each.
    name: str
    #: What a summary calls it.
    noun: str
    #: It is watched once the tests have imported this module. Nobody can change it before that.
    module: str
    #: How to read it and put it back, given that module.
    access: Callable[[Any], Access | None] | type["KeyedState"] | type["Operators"]
    fix: str
    #: The module's public function that sets it. It is patched, so that the finding has a line.
    setter: str = ""
    #: False if a change is only a note, because libraries and correct tests make it too.
    warns: bool = True


def calls(getter: str, setter: str) -> Callable[[Any], Access | None]:
    """The access through two functions of a module, or none if this version lacks them.

    The functions are looked up once, so that we never call a mock that a test has put in their place.
    """

    def access(module: Any) -> Access | None:
        try:
            return Access(*operator.attrgetter(getter, setter)(module))
        except AttributeError:
            return None

    return access


class KeyedState:
    """Many values of one sort, such as the environment variables. Each becomes a `Setting` once it is touched."""

    def __init__(self, module: Any, description: Description, context: TrackerContext) -> None:
        """A `*` in the description's name, noun and fix stands for a member's label."""
        self.module = module
        self.context = context
        #: Where each member was set since the last poll, if the setter is patched.
        self.set_at: dict[Any, Creation] = {}
        self._description = description
        self.settings: dict[Hashable, Setting] = {}
        self.start()

    def start(self) -> None:
        """Note what is there already, and patch the setters."""

    def touched(self) -> Iterable[tuple[Any, object]]:
        """The key and the previous value of each member that may have changed since the last call.

        That value is only used for a member that has no setting yet.
        """
        raise NotImplementedError

    def access(self, key: Any) -> Access:
        raise NotImplementedError

    def label(self, key: Any) -> str:
        return str(key)

    def is_first_use(self, key: Any) -> bool:
        """Whether a library has given this member its value for its own purposes, so that no test is to blame."""
        return False

    def poll(self, scope: OwnerScope) -> list[Tracked]:
        changes: list[Tracked] = []
        for key, previous in self.touched():
            if key not in self.settings:
                self.settings[key] = self.access(key).setting(self.describe(key), previous)
            setting = self.settings[key]
            setting.set_at = self.set_at.get(key)
            exempt = setting.set_at is not None and setting.set_at.scope is UNOWNED
            changes += setting.poll(UNOWNED if exempt or self.is_first_use(key) else scope)
            self.set_at.pop(key, None)
        return changes

    def describe(self, key: Any) -> Description:
        label, general = self.label(key), self._description
        name, noun, fix = (text.replace("*", label) for text in (general.name, general.noun, general.fix))
        return general._replace(name=name, subject=name, noun=noun, fix=fix)


class Snapshot:
    """Tells which entries of a dict have changed. It compares by identity, so that it runs no code of a mock."""

    def __init__(self, entries: dict[Any, object]) -> None:
        self._last = dict(entries)

    def update(self, entries: dict[Any, object]) -> list[tuple[Any, object]]:
        """The key and the previous value of each entry that was added, replaced or removed. None stands for absent."""
        last = self._last
        # A new key goes to the end, so there is no need to compare the others.
        same_keys = len(entries) == len(last) and next(reversed(entries), None) == next(reversed(last), None)
        if same_keys and not any(map(operator.is_not, entries.values(), last.values())):
            return []
        now = self._last = dict(entries)
        return [(key, last.get(key)) for key in {**last, **now} if last.get(key) is not now.get(key)]


def caller(creation: Creation, context: TrackerContext, *through: str) -> tuple[CodeOrigin, str]:
    """Whose code made a call, and its file, leaving out the files that only pass the call on."""
    for file, _, _ in creation.stack:
        if not (short := context.sources.short(file)).startswith(through):
            return context.sources.code_origin(file), short
    return CodeOrigin.PLATFORM, ""
