"""Giving what is left its chance to go away: a wait while that is of use, and a garbage collection."""

import gc
import sys
import threading
import traceback
import weakref
from dataclasses import replace
from types import FrameType

from pytest_torchguard.blame.groups import Group, Leak
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.ownership import held_by
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import Rank

# Wait this long before collecting: most stragglers, such as a finished loader's threads, go sooner than that takes.
_BRIEF_WAIT = 0.05


def wait_and_collect(groups: list[Group], options: CheckOptions, context: TrackerContext) -> list[Leak]:
    """Returns what is still there, and what went only because we dropped the test's `self` or collected."""
    start, remaining = unmocked.monotonic(), _Remaining(groups, context)
    on_self = remaining.describe(held_by([options.runner.instance()], groups, context))
    if on_self:
        options.runner.drop_instance()
    remaining.wait(until=start + min(_BRIEF_WAIT, options.grace))
    collected = remaining.collect()
    if remaining.wait(until=start + options.grace):  # a thread that has ended may have left more garbage
        collected += remaining.collect()

    leaks = remaining.describe(remaining.groups)
    still_there = set(remaining.groups)
    on_self = [leak for leak in on_self if leak.group not in still_there]
    leaks += [replace(leak, ended_by="dropping self") for leak in on_self if KINDS[leak.kind].kept_on_self]
    if not options.runner.raised:  # otherwise the cycle is the traceback's, and not the test's fault
        explained = still_there | {leak.group for leak in on_self}
        leaks += [replace(leak, ended_by="collection") for leak in collected if leak.group not in explained]
    return leaks


class _Remaining:
    def __init__(self, groups: list[Group], context: TrackerContext) -> None:
        self.groups = groups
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
            worth_waiting = self._worth_waiting()
            progress |= self._forget_what_has_gone()
            if not (worth_waiting and self.groups and unmocked.monotonic() < until):
                break
            unmocked.sleep(pause)
            pause = min(2 * pause, 0.02)
        return progress

    def _worth_waiting(self) -> bool:
        any_thread = threads_at_work(self._context)
        other_thread = any_thread and threads_at_work(self._context, of_composites=False)
        for group in self.groups:
            with self._context.faults.contained(group.lead.kind):
                if other_thread if _needs_closing(group) else any(part.may_end(any_thread) for part in group.parts):
                    return True
        return False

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

        watches = list(map(watch, self.describe([group for group in self.groups if group.lead.rank is Rank.PROCESS])))
        # Try the young generations first: that takes about 1% of a full collection's time.
        for generation in 1, 2:
            if any(group.lead.holdable for group in self.groups):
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
    return composite.running() or (composite.type.outlives_its_object and group.lead.rank is Rank.THREAD)


def _is_idle(frame: FrameType) -> bool:
    """Whether this innermost frame waits for something that only another thread or process can give."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place == ("threading", "wait"):
        local = frame.f_locals
        waiters = getattr(local.get("self"), "_waiters", ())
        return local.get("timeout") is None and local.get("waiter") in waiters
    if place == ("socket", "accept"):
        return frame.f_back is not None and frame.f_back.f_code.co_name == "accept"  # a multiprocessing one
    return False


def _runs_a_task(frame: FrameType | None) -> bool:
    """An executor's thread works for whoever submitted the task, whoever started it."""
    stack = traceback.walk_stack(frame) if frame else ()
    return any(
        (each.f_globals.get("__name__"), each.f_code.co_name) == ("concurrent.futures.thread", "run")
        for each, _ in stack
    )


def threads_at_work(context: TrackerContext, *, of_composites: bool = True) -> bool:
    """Whether a thread, other than those already left behind, is at work or may wake by itself.

    If not `of_composites`, the service threads of pools, loaders and the like do not count.
    """
    frames = sys._current_frames()
    del frames[unmocked.get_ident()]  # otherwise this frame refers to itself, and keeps its callers' locals alive
    for thread in unmocked.threads():
        if thread.ident == unmocked.get_ident() or isinstance(thread, threading._DummyThread):
            continue
        creation = context.thread_creations.get(thread)
        frame = frames.get(thread.ident or 0)
        left_behind = creation and not creation.scope.open and creation.scope.owner.type in ("test", "fixture")
        ignored = creation and creation.composite and not of_composites
        if (left_behind or ignored) and not _runs_a_task(frame):
            continue
        if frame is None or not (_is_idle(frame) or _only_keeps_time(thread)):
            return True
    return False


def _only_keeps_time(thread: threading.Thread) -> bool:
    return type(thread).__module__ == "tqdm._monitor" or thread.name.startswith("pytest_timeout")
