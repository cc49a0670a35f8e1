"""Giving what is left its chance to go away: a wait while that is of use, and a garbage collection."""

import gc
import weakref
from dataclasses import replace

from pytest_torchguard.blame.groups import Group, Leak
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.ownership import held_by
from pytest_torchguard.blame.proof import look_for_holders
from pytest_torchguard.blame.threads import threads_at_work
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope, PartType

# Wait this long before collecting: most stragglers, such as a finished loader's threads, go sooner than that takes.
_BRIEF_WAIT = 0.05


def wait_and_collect(
    groups: list[Group], scope: OwnerScope, options: CheckOptions, context: TrackerContext
) -> list[Leak]:
    """Returns what is still there, and what went only because we dropped the test's `self` or collected."""
    start = unmocked.monotonic()
    remaining = _Remaining(groups, scope, start + options.grace, context)
    on_self = remaining.describe(held_by([options.runner.instance()], groups, context, "the test's `self`"))
    if on_self:
        options.runner.drop_instance()
    remaining.wait(until=start + min(_BRIEF_WAIT, options.grace))
    collected = remaining.collect()
    look_for_holders(remaining.describe(remaining.groups), context)  # a note is not worth a wait
    if remaining.wait(until=start + options.grace):  # a thread that has ended may have left more garbage
        collected += remaining.collect()
    for group in remaining.may_still_end:
        group.unchecked["whether it ends later"] = f"torchguard_grace is {options.grace:g} s"

    leaks = remaining.describe(remaining.groups)
    still_there = set(remaining.groups)
    on_self = [leak for leak in on_self if leak.group not in still_there]
    leaks += [replace(leak, ended_by="dropping self") for leak in on_self if KINDS[leak.kind].kept_on_self]
    if not options.runner.raised:  # otherwise the cycle is the traceback's, and not the test's fault
        explained = still_there | {leak.group for leak in on_self}
        leaks += [replace(leak, ended_by="collection") for leak in collected if leak.group not in explained]
    return leaks


class _Remaining:
    def __init__(self, groups: list[Group], scope: OwnerScope, deadline: float, context: TrackerContext) -> None:
        self.groups = groups
        #: Those that a longer wait might have seen go.
        self.may_still_end: list[Group] = []
        self._scope = scope
        self._deadline = deadline
        self._context = context

    def describe(self, groups: list[Group]) -> list[Leak]:
        return [leak for group in groups if (leak := group.describe(self._context))]

    def _forget_what_has_gone(self) -> bool:
        """Returns whether anything has."""
        before = sum(len(group.parts) for group in self.groups)
        for group in self.groups:
            group.parts = self._context.alive(group.parts)
        after = sum(len(group.parts) for group in self.groups)
        self.groups = [group for group in self.groups if group.counts(self._context)]
        return after < before

    def wait(self, until: float) -> bool:
        """Wait while something may still go by itself. Returns whether anything did."""
        progress, pause = False, 0.0005
        while self.groups:
            # Ask this first: if the last busy thread ends in between, we still see all that it has closed.
            self.may_still_end = self._worth_waiting_for()
            progress |= self._forget_what_has_gone()
            if not (self.may_still_end and self.groups and unmocked.monotonic() < until):
                break
            unmocked.sleep(pause)
            pause = min(2 * pause, 0.02)
        return progress

    def _worth_waiting_for(self) -> list[Group]:
        groups = [group for group in self.groups if not group.unheld]
        threads = threads_at_work(groups, self._scope, self._deadline, self._context) if groups else []
        other_thread = any(not thread.serves_a_composite for thread in threads)
        worth_it = []
        for group in groups:
            with self._context.faults.contained(group.main_part.kind):
                if _needs_closing(group) or (group.main_part.native and group.unheld is False):
                    may_end = other_thread
                else:
                    part_type = group.main_part.part_type
                    may_end = any(part.may_end(bool(threads)) for part in group.parts if part.part_type is part_type)
                if may_end:
                    worth_it.append(group)
        return worth_it

    def collect(self) -> list[Leak]:
        """Collect garbage. Returns the groups with live processes that were garbage."""
        garbage: list[Leak] = []
        this_thread = unmocked.get_ident()

        def watch(leak: Leak) -> object:
            def on_death(ref: object) -> None:
                if unmocked.get_ident() == this_thread:  # if another thread drops it just now, it was no garbage
                    garbage.append(leak)

            instance = leak.group.composite.ref() if leak.group.composite else None
            return None if instance is None else weakref.ref(instance, on_death)

        with_processes = [group for group in self.groups if group.main_part.part_type is PartType.PROCESS]
        watches = list(map(watch, self.describe(with_processes)))
        # Try the young generations first: that takes about 1% of a full collection's time.
        for generation in 1, 2:
            if any(group.main_part.holdable for group in self.groups):
                self._collect_generation(generation)
        del watches
        return garbage

    def _collect_generation(self, generation: int) -> None:
        composites = self._context.live_composites()
        kept = [composite.attributes().get(name) for composite in composites for name in composite.type.keep_during_gc]
        gc.collect(generation)
        del kept
        self._forget_what_has_gone()


def _needs_closing(group: Group) -> bool:
    """Whether it runs until it is told to stop. Its own threads will never do that, but another thread might."""
    composite = group.composite
    if composite is None:
        return False
    return composite.running() or (composite.type.outlives_its_object and group.main_part.part_type is PartType.THREAD)
