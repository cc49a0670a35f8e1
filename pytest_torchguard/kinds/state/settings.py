"""Following process-wide settings, so that each change is blamed once, on the owner that made it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from pytest_torchguard.kinds.state.values import copied
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Creation, Description, OwnerScope, Tracked, next_moment

_MOST_REMEMBERED = 100
_BACK_TO_FIRST = "that is its first value, though an import or a fixture had set another"


def changed_from_to(before: object, after: object) -> str:
    return f"was changed from {before} to {after} and not put back"


class Setting:
    """One value, and the owners that have changed it."""

    def __init__(
        self,
        kind: str,
        description: Description,
        read: Callable[[], Any],
        initial: object,
        *,
        restore: Callable[[Any], object] | None = None,
        plain: Callable[[Any], object] = lambda value: value,
        wording: Callable[[Any, Any], str] = changed_from_to,
        note_reason: Callable[[Any, Any], str] = lambda before, after: "",
        strict: bool = False,
    ) -> None:
        """The summary is the description's `noun`, and then the `wording` of the plain values before and after.

        A `plain` value is what is compared and remembered. It refers to no object of a test, and holds no secret.
        A change is at most a note if it has a `note_reason`, or, unless `strict`, leads back to the initial value.
        """
        self.kind = kind
        self.description = description
        self.read = read
        self.restore = restore
        self.plain = plain
        self.wording = wording
        self.note_reason = note_reason
        self.strict = strict
        #: The plain values at the start and at the last poll.
        self.value = self.initial = plain(initial)
        #: Where the setter was last called, if it is patched.
        self.set_at: Creation | None = None
        #: One for each owner, the oldest first.
        self.changes: list[Change] = []
        #: What `restore` needs to bring the current value back.
        self._saved = copied(initial)

    def watch_setter(self, context: TrackerContext, target: Any, name: str) -> None:
        def note(*args: object, **kwargs: object) -> None:
            self.set_at = context.creation()

        # Only the line comes from this. A change that bypasses the setter is found all the same, by `poll`.
        context.patches.after(self.kind, target, name, note)

    def poll(self, scope: OwnerScope) -> list[Tracked]:
        """Blame any change since the last poll on this scope."""
        raw = self.read()
        value = self.plain(raw)
        if value == self.value:
            return []
        before, self.value = self.value, value
        saved, self._saved = self._saved, copied(raw)
        set_at, self.set_at = self.set_at, None
        stack = set_at.stack if set_at and set_at.scope is scope else ()
        for change in reversed(self.changes):
            if change.creation.scope is scope and scope.open:
                change.after = value  # for example, a fixture's teardown that puts the value back
                change.creation.stack = change.creation.stack or stack
                return []
        change = Change(self, before, value, self._repairs(scope), Creation(scope, stack))
        if self.restore:
            change.undo = functools.partial(self.restore, saved)
        finished = [each for each in self.changes if not each.creation.scope.open]
        forgotten = {*finished[:-_MOST_REMEMBERED], *(each for each in finished if each.before == each.after)}
        self.changes = [*(each for each in self.changes if each not in forgotten), change]
        return [change]

    def left_for(self, scope: OwnerScope) -> list[Change]:
        """The leaks that made the value what it was when this scope began, the latest first."""
        earlier = [each for each in self.changes if each.before != each.after and each.creation.scope is not scope]
        leaks = list(itertools.takewhile(lambda each: each.is_leak() and not each.is_repair(), reversed(earlier)))
        # Several owners can each add to a collection. Any other value is the last one's alone.
        return leaks if isinstance(self.value, list | dict | set) else leaks[:1]

    def _repairs(self, scope: OwnerScope) -> list[object]:
        """The values that this scope's owner may leave without blame, because they only undo someone else's change."""
        on_purpose = [change.after for change in self.changes if not change.is_leak()]
        # A wider fixture is set up after its first test has begun, but that test may not undo it.
        since_it_began = [each for each in self.changes if each.moment > scope.began and not each.is_a_set_up()]
        repairs = [on_purpose[-1] if on_purpose else self.initial, *(each.before for each in since_it_began[:1])]
        # A teardown may undo what its module set as it was imported.
        return [*repairs, self.initial] if scope.owner.type == "fixture" else repairs


class Change(Tracked):
    holdable = False

    def __init__(
        self, setting: Setting, before: object, after: object, repairs: list[object], creation: Creation
    ) -> None:
        self.setting = setting
        self.before = before
        self.after = after
        self.kind = setting.kind
        self.creation = creation
        self.moment = next_moment()
        #: Puts the value from before back.
        self.undo: Callable[[], object] | None = None
        self._repairs = repairs

    def is_a_set_up(self) -> bool:
        """Whether it is that of a wider fixture whose teardown is yet to come."""
        return self.creation.scope.owner.type == "fixture" and self.creation.scope.open

    def is_leak(self) -> bool:
        """False if the value is meant to stay, as when an import has set it."""
        return self.creation.scope.owner.type in ("test", "fixture") and not self.is_a_set_up()

    def is_repair(self) -> bool:
        return self.after in (self.before, *self._repairs)

    def alive(self) -> bool:
        return not self.is_repair() and self.setting.value == self.after

    def describe(self) -> Description:
        setting, description = self.setting, self.setting.description
        reason = description.note_reason or setting.note_reason(self.before, self.after)
        if self.after == setting.initial and not (setting.strict or reason):
            reason = _BACK_TO_FIRST
        summary = f"{description.noun} {setting.wording(self.before, self.after)}"
        return description._replace(summary=summary, note_reason=reason)

    def after_exit(self) -> None:
        return None

    def release(self) -> str:
        if self.undo is None:
            raise NotReleased("it has no `restore` function")
        self.undo()
        return "put it back"


def poll_settings(settings: Iterable[Setting], context: TrackerContext) -> list[Tracked]:
    return [change for setting in settings for change in setting.poll(context.current)]
