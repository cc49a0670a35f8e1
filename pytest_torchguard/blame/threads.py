"""Which threads may still release a leak? If none may, there is nothing to wait for.

A thread counts if it is awake and concerned. It is concerned if the owner started it, if it runs an executor's task,
if it can reach the leak, or if it is running at this moment. So a fixture's server, a heartbeat and an idle pool make
nothing wait.
"""

import functools
import sys
import threading
from collections.abc import Hashable, Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.heap.handles import ANY_NATIVE_OBJECT, attributes, module_file
from pytest_torchguard.heap.roots import frames_from, locals_of
from pytest_torchguard.heap.walk import Expander, Walk
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope


class Threads:
    """The other threads at one moment."""

    def __init__(self, groups: list[Group], scope: OwnerScope, context: TrackerContext) -> None:
        self._groups = groups
        self._scope = scope
        self._context = context

    @functools.cached_property
    def at_work(self) -> bool:
        """Whether any may release one of the groups."""
        return self._any_at_work(with_service=True)

    @functools.cached_property
    def other_than_service_at_work(self) -> bool:
        """The same without the service threads of a pool, a loader or the like, unless they run a task."""
        return self._any_at_work(with_service=False)

    def _any_at_work(self, *, with_service: bool) -> bool:
        listed = [thread for thread in unmocked.threads() if not isinstance(thread, threading._DummyThread)]
        # A thread that has ended is listed no more, while it still drops its target and runs the finalizers.
        ended = self._scope.thread_idents.difference(thread.ident for thread in listed)
        if ended and not ended.isdisjoint(sys._current_frames()):
            return True
        threads = [thread for thread in listed if _may_work(thread)]
        awake: set[threading.Thread] = set()
        # Look twice: a thread may wake another and fall asleep between our looks at the two.
        for _ in range(2) if threads else ():
            frames = _innermost_frames(threads)
            able = [thread for thread in threads if self._is_able(thread, frames[thread], with_service)]
            awake.update(thread for thread in able if not _is_asleep(frames[thread]))
            if any(self._is_concerned(thread, frames[thread]) for thread in awake):
                return True
            # A running thread may be in the middle of dropping the leak, which none of its variables then leads to.
            if any(self._context.system.is_on_a_core(thread.native_id) for thread in awake):
                return True
        if not awake:
            return False
        wanted = {handle for group in self._groups for handle in group.handles(self._context)}
        if any(group.main_part.native for group in self._groups):
            wanted.add(ANY_NATIVE_OBJECT)
        # Whoever holds the queue or the event on which a concerned thread sleeps may wake it.
        sources, sleepers = self._context.sources, {each: frames[each] for each in threads if _is_asleep(frames[each])}
        for thread, frame in sleepers.items():
            if frame and (self._is_concerned(thread, frame) or _reach([frame], wanted, sources)):
                wanted.update(id(value) for value in locals_of(frame).values() if _is_object(value))
        return _reach([frames[thread] for thread in awake], wanted, sources)

    def _is_able(self, thread: threading.Thread, frame: FrameType | None, with_service: bool) -> bool:
        """What an earlier owner has left running is no help, unless it runs a task."""
        creation = self._context.thread_creations.get(thread)
        left_behind = creation and not creation.scope.open and creation.scope.owner.type in ("test", "fixture")
        return not (left_behind or (creation and creation.composite and not with_service)) or _runs_a_task(frame)

    def _is_concerned(self, thread: threading.Thread, frame: FrameType | None) -> bool:
        creation = self._context.thread_creations.get(thread)
        return frame is None or bool(creation and creation.scope.owner == self._scope.owner) or _runs_a_task(frame)


def _innermost_frames(threads: list[threading.Thread]) -> dict[threading.Thread, FrameType | None]:
    frames = sys._current_frames()
    del frames[unmocked.get_ident()]  # otherwise this frame refers to itself, and keeps its callers' locals alive
    return {thread: frames.get(thread.ident or 0) for thread in threads}


def _is_asleep(frame: FrameType | None) -> bool:
    """Whether its code shows that only another thread can wake it."""
    place = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    if frame and place == ("threading", "wait"):
        local = locals_of(frame)
        return local.get("timeout") is None and local.get("waiter") in getattr(local.get("self"), "_waiters", ())
    return place == ("socket", "accept")


def _is_object(value: object) -> bool:
    return type(value) not in (int, float, str, bool, type(None), tuple, type, FunctionType)


def _may_work(thread: threading.Thread) -> bool:
    if thread.ident == unmocked.get_ident():
        return False
    return type(thread).__module__ != "tqdm._monitor" and not thread.name.startswith("pytest_timeout")


def _runs_a_task(frame: FrameType | None) -> bool:
    """An executor's thread works for whoever submitted the task, whoever started it."""
    places = ((each.f_globals.get("__name__"), each.f_code.co_name) for each in frames_from(frame))
    return ("concurrent.futures.thread", "run") in places


def _reach(frames: list[FrameType | None], wanted: set[Hashable], sources: SourceFiles) -> bool:
    roots: list[object] = []
    for each in (each for frame in frames for each in frames_from(frame)):
        roots += locals_of(each).values()
        if sources.code_origin(each.f_code.co_filename) is not CodeOrigin.PLATFORM:
            roots += _named_globals(each.f_code, each.f_globals)
    return any(True for _ in _WalkThroughCalls(wanted, sources).matches(roots))


def _named_globals(code: CodeType, namespace: dict[str, Any]) -> list[object]:
    """The globals that this code uses, also those that it writes as `module.name`."""
    values = [namespace[name] for name in code.co_names if name in namespace]
    modules = [attributes(value) for value in values if type(value) is ModuleType]
    values += [module[name] for module in modules for name in code.co_names if name in module]
    inner = (constant for constant in code.co_consts if type(constant) is CodeType)
    return values + [value for each in inner for value in _named_globals(each, namespace)]


class _WalkThroughCalls(Walk):
    """It also follows the globals that the user's functions use, since a thread may call those functions."""

    def __init__(self, wanted: set[Hashable], sources: SourceFiles) -> None:
        super().__init__(wanted, functools.partial(_is_user_or_library, sources))
        self._sources = sources

    def expander(self, cls: type) -> Expander:
        expand = super().expander(cls)
        return functools.partial(_with_globals, expand, self._sources) if cls is FunctionType else expand


def _is_user_or_library(sources: SourceFiles, module: str) -> bool:
    return sources.code_origin(module_file(module)) in (CodeOrigin.USER, CodeOrigin.LIBRARY)


def _with_globals(expand: Expander, sources: SourceFiles, function: FunctionType) -> Iterable[object]:
    is_users = sources.code_origin(function.__code__.co_filename) is CodeOrigin.USER
    return [*expand(function), *(_named_globals(function.__code__, function.__globals__) if is_users else ())]
