"""Undoing leaks after their verdict, so that later tests start clean. Each kind says how to release its own."""

import collections
from collections.abc import Callable

from pytest_torchguard.blame.check import checking
from pytest_torchguard.blame.findings import Reported
from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.ownership import held_by
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.heap.roots import thread_locals
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Finding
from pytest_torchguard.system.unmocked import wait_until
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Event, OwnerScope, PartType, Tracked

#: For the threads of something that was just stopped.
_SECONDS_TO_END = 1.0
_DID_NOT_HELP = "it is still there after the attempt"


def clean_up(scopes: Scopes, scope: OwnerScope, reported: list[Reported]) -> list[Finding]:
    """Undo what the scope's checks have found. Returns the findings, which then say so."""
    undoing, as_found = _CleanUp(reported, scopes.context), [each.finding for each in reported]

    def undo() -> list[Finding]:
        undoing.release()
        scopes.poll()
        return list(map(undoing.with_outcome, reported))

    return checking(scopes, scope, lambda: scopes.context.faults.attempt("clean-up", None, undo)) or as_found


def not_undone(reported: list[Reported], reason: str) -> list[Finding]:
    """In place of `clean_up`, where that is not safe."""
    return [each.finding.with_row("not undone", reason if _is_to_undo(each) else "") for each in reported]


class _CleanUp:
    """Releases the leaks of one owner, and then tells what came of each."""

    def __init__(self, reported: list[Reported], context: TrackerContext) -> None:
        self._context = context
        self._groups = [leak.group for each in reported if _is_to_undo(each) for leak in each.leaks]
        #: What was done to each group that was still there.
        self._done: dict[Group, list[str]] = {}
        self._problems: dict[Tracked, str] = {}

    def release(self) -> None:
        self._done |= {group: [] for group in self._groups if group not in self._done and self._left_of(group)}
        # Whatever uses a file goes before that file, and state goes last, the latest change first.
        latest_first = list(reversed(self._done))
        for group in sorted(latest_first, key=lambda group: (not group.main_part.holdable, group.main_part.part_type)):
            self._release(group)
        threads = [part for group in self._done for part in group.parts if part.part_type is PartType.THREAD]
        if any(done for group, done in self._done.items() if group.composite):
            wait_until(lambda: not self._context.alive(threads), _SECONDS_TO_END)

    def _left_of(self, group: Group) -> list[Tracked]:
        left = group.remaining(self._context)
        return [part for part in left.parts if not isinstance(part, Event)] if left else []

    def _release(self, group: Group) -> None:
        composite = group.composite
        instance = composite.ref() if composite else None
        stop = composite.type.release if composite and instance is not None else None
        maker = self._context.ages.maker_of(instance) if stop else None
        if maker and maker.owner != group.main_part.creation.scope.owner:
            self._problems |= dict.fromkeys(group.parts, "someone else has made it, and later tests may need it")
            return
        for part in self._left_of(group):
            self._attempt(group, part.before_release, [part])
        failed = stop and not self._attempt(group, lambda: stop(instance), group.parts)
        # If the object could not stop itself, its descriptors may still be in use. Its processes can be ended.
        for part_type in [PartType.PROCESS] if failed else PartType:
            self._release_parts(group, part_type)

    def _release_parts(self, group: Group, part_type: PartType) -> None:
        # A process that has ended may have left children.
        candidates = group.parts if part_type is PartType.PROCESS else self._left_of(group)
        parts = [part for part in candidates if part.part_type is part_type]
        if not parts:
            return
        if part_type is PartType.THREAD and self._done[group]:
            wait_until(lambda: not self._context.alive(parts), _SECONDS_TO_END)
        if part_type is PartType.DESCRIPTOR and self._a_thread_holds(group):
            self._problems |= dict.fromkeys(parts, "a thread that still runs may be using it")
            return
        for part in parts:
            if part_type is PartType.PROCESS or self._context.alive([part]):  # it may have gone with the one before
                self._attempt(group, part.release, [part])

    def _a_thread_holds(self, group: Group) -> bool:
        if any(part.part_type is PartType.THREAD for part in self._left_of(group)):
            return True
        variables = [root.value for root in thread_locals(self._context.sources)]
        return bool(held_by(variables, [group], self._context))

    def _attempt(self, group: Group, release: Callable[[], str | None], parts: list[Tracked]) -> bool:
        try:
            if done := release():
                self._done[group].append(done)
        except Exception as error:
            problem = str(error) if isinstance(error, NotReleased) else f"{type(error).__name__}: {error}"
            self._problems |= dict.fromkeys(parts, problem)
            return False
        return True

    def with_outcome(self, reported: Reported) -> Finding:
        """The finding, with lines on what was undone and what was not. They go by what is still there."""
        finding = reported.finding
        done: list[str] = []
        raised_by_rule = not _is_to_undo(reported) and finding.severity == "fail"
        problems = ["a rule makes it fail, but it is not proven to be a leak"] if raised_by_rule else []
        for group in (leak.group for leak in reported.leaks) if _is_to_undo(reported) else ():
            left = self._left_of(group)
            problems += [self._problems.get(part, _DID_NOT_HELP) for part in left]
            if group in self._done and group.main_part not in left:
                done += self._done[group] or ["it ended as another leak was undone"]
        return finding.with_row("undone", _summed_up(done)).with_row("not undone", "\n".join(dict.fromkeys(problems)))


def _is_to_undo(reported: Reported) -> bool:
    """What a rule accepts is meant to stay. What is in the baseline is a leak all the same."""
    # A rule can make a note fail, and so join it to the finding of a proven leak.
    is_proven = bool(reported.leaks) and all(leak.verdict.severity != "note" for leak in reported.leaks)
    return reported.finding.accepted_by != "rule" and (is_proven or KINDS[reported.finding.kind].undoes_notes)


def _summed_up(texts: list[str]) -> str:
    counts = collections.Counter(texts)
    return "\n".join(text + (f" ({count} times)" if count > 1 else "") for text, count in counts.items())
