"""Process-wide state that a test leaves changed. `process.py` and `table.py` list what is watched."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_torchguard.kinds.state import process
from pytest_torchguard.kinds.state.access import Row
from pytest_torchguard.kinds.state.settings import Change, Setting
from pytest_torchguard.model import State
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Description, OwnerScope, Tracked

_WARN_REASON = "it leaks no resource, but later tests run with it"
_NOTE_REASON = "later tests run with it, which may or may not matter to them"
_AS_ASKED = 'its State has severity="{}"'
_MOST_CHANGES_SHOWN = 12


def _rows_of_torch() -> tuple[Row, ...]:
    from pytest_torchguard.kinds.state.table import ROWS  # late, because many a run has no torch

    return ROWS


class StateTracker(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        #: What polls each row and each of the project's states, with the name under which a fault switches it off.
        self._polls: list[tuple[str, Callable[[OwnerScope], list[Tracked]]]] = []
        #: The changes that still hold the value from before them.
        self._undoable: list[Change] = []
        self._watch_rows(process.ROWS)
        context.imports.when_loaded("state", "torch", lambda torch: self._watch_rows(_rows_of_torch()))

    def _watch_rows(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.context.imports.when_loaded(f"state:{row.name}", row.module, functools.partial(self._watch_row, row))

    def _watch_row(self, row: Row, module: Any) -> None:
        description = Description(row.name, row.name, row.noun, fix=row.fix)
        if row.warns:
            description = description._replace(warn_reason=_WARN_REASON)
        else:
            description = description._replace(note_reason=_NOTE_REASON)
        if isinstance(row.access, type):
            self._polls.append((f"state:{row.name}", row.access(module, description, self.context).poll))
        elif access := row.access(module):
            setting = access.setting(description, access.read())
            if row.setter:
                setting.watch_setter(self.context, module, row.setter)
            self._polls.append((f"state:{row.name}", setting.poll))

    def watch(self, state: State) -> None:
        from pytest_torchguard.kinds.state.project import project_access

        fix = "Put it back before the test ends, in a `finally` block or a fixture."
        description = Description(state.name, state.name, state.name, fix=fix)
        if state.severity == "warn":
            description = description._replace(warn_reason=_AS_ASKED.format(state.severity))
        elif state.severity == "note":
            description = description._replace(note_reason=_AS_ASKED.format(state.severity))
        with self.context.faults.contained(check := f"state:{state.name}"):
            access = project_access(state, self.context.clock, functools.partial(self.context.faults.record, check))
            self._polls.append((check, access.setting(description, access.read(), strict=True).poll))

    def poll(self) -> Iterable[Tracked]:
        scope, attempt = self.context.current, self.context.faults.attempt
        found: list[Tracked] = []
        for check, poll in self._polls:
            found += attempt(check, (), poll, scope)
        if found or self._undoable:
            self._let_go_of_old_values(found)
        return found

    def _let_go_of_old_values(self, found: list[Tracked]) -> None:
        """An old value, such as a signal handler, may keep a finished owner's resources alive."""
        changes = [*self._undoable, *(item for item in found if isinstance(item, Change))]
        self._undoable = []
        for change in changes:
            if change.creation.scope.open and self.context.options.cleanup:
                self._undoable.append(change)
            else:
                change.undo = None


def changes_since(moment: int, known: list[Tracked]) -> Iterator[tuple[str, object, object]]:
    """Each name with its plain value then and now. Not the variables, of whose values only a hash is known."""
    first: dict[Setting, Change] = {}
    for change in sorted((each for each in known if isinstance(each, Change)), key=lambda each: each.moment):
        if change.moment > moment and not change.setting.description.secret:
            first.setdefault(change.setting, change)
    for setting, change in first.items():
        if setting.value != change.before:
            yield setting.description.name, change.before, setting.value


def _leads(failure: Failure) -> Iterator[str]:
    """What earlier owners have left changed, the latest first."""
    settings = dict.fromkeys(change.setting for change in failure.past(Change))
    changes = [change for setting in settings for change in setting.left_for(failure.scope)]
    left: dict[str, list[str]] = collections.defaultdict(list)
    operators = [item for item in failure.past(Tracked) if item.kind == "state" and item.holdable and item.alive()]
    for item in sorted([*changes, *operators], key=lambda item: -item.creation.scope.began):
        scope = item.creation.scope
        if not scope.open and scope.owner.type in ("test", "fixture"):
            left[failure.owner_of(item)].append(item.describe().summary)
    lines = [f"  by {owner}: {summary}" for owner, summaries in left.items() for summary in summaries]
    if lines:
        yield "A lead, which may not be the cause: this test began with state that was left changed"
        yield from lines[:_MOST_CHANGES_SHOWN]
    if len(lines) > _MOST_CHANGES_SHOWN:
        yield f"  and {len(lines) - _MOST_CHANGES_SHOWN} older changes"
    if lines:
        yield "To find and prove the cause, run again with --torchguard-bisect"


KIND = Kind(
    "state",
    StateTracker,
    action="set",
    check_names=lambda: dict.fromkeys(row.name for row in (*process.ROWS, *_rows_of_torch())),
    takes_project_names=True,
    stable_names=True,
    hides_repeats=True,
    undoes_notes=True,
    in_children="tasks",
    leads=_leads,
)
