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
from typing import Any, NamedTuple

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.heap import Expander, WalkFromModules
from pytest_torchguard.blame.roots import frames_from, locals_of
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.system.thread_states import Waiting, waiting_for
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.handles import ANY_NATIVE_OBJECT, attributes
from pytest_torchguard.tracking.tracked import OwnerScope

_MOST_STEPS = 20_000


class Worker(NamedTuple):
    #: Whether it is the service thread of a pool, a loader or the like, and runs no task.
    serves_a_composite: bool


def threads_at_work(groups: list[Group], scope: OwnerScope, until: float, context: TrackerContext) -> list[Worker]:
    """The threads that may release one of the groups before the time `until`."""
    # Look twice: a thread may wake another and fall asleep between our looks at the two.
    return _look(groups, scope, until, context) or _look(groups, scope, until, context)


def _look(groups: list[Group], scope: OwnerScope, until: float, context: TrackerContext) -> list[Worker]:
    frames = sys._current_frames()
    del frames[unmocked.get_ident()]  # otherwise this frame refers to itself, and keeps its callers' locals alive
    threads = {thread: frames.get(thread.ident or 0) for thread in unmocked.threads() if _may_work(thread)}
    states = {thread: waiting_for(thread, frame, until) for thread, frame in threads.items()}
    awake = [thread for thread, waiting in states.items() if _is_awake(waiting, context)]
    if not awake:
        return []

    wanted = {handle for group in groups for handle in group.handles()}
    if any(group.main_part.native for group in groups):
        wanted.add(ANY_NATIVE_OBJECT)

    def concerned(thread: threading.Thread) -> bool:
        creation, frame = context.thread_creations.get(thread), threads[thread]
        if frame is None or _runs_a_task(frame) or (creation and creation.scope.owner == scope.owner):
            return True
        # A running thread may be in the middle of dropping the leak, which none of its variables then leads to.
        return states[thread] is Waiting.PROCESSOR or _reaches(frame, wanted, context.sources)

    # Whoever holds the queue or the event on which a concerned thread sleeps may wake it.
    sleepers = [frame for thread, frame in threads.items() if frame and thread not in awake and concerned(thread)]
    wanted.update(id(value) for frame in sleepers for value in locals_of(frame).values() if _is_object(value))

    workers = []
    for thread in filter(concerned, awake):
        creation = context.thread_creations.get(thread)
        left_behind = creation and not creation.scope.open and creation.scope.owner.type in ("test", "fixture")
        runs_a_task = _runs_a_task(threads[thread])
        if runs_a_task or not left_behind:
            workers.append(Worker(bool(creation and creation.composite) and not runs_a_task))
    return workers


def _is_object(value: object) -> bool:
    return type(value) not in (int, float, str, bool, type(None), tuple, type, FunctionType)


def _may_work(thread: threading.Thread) -> bool:
    if thread.ident == unmocked.get_ident() or isinstance(thread, threading._DummyThread):
        return False
    return type(thread).__module__ != "tqdm._monitor" and not thread.name.startswith("pytest_timeout")


def _is_awake(waiting: Waiting, context: TrackerContext) -> bool:
    """Whether it runs, or may wake without the help of another thread."""
    return bool(context.system.children()) if waiting is Waiting.INPUT else waiting is not Waiting.ANOTHER_THREAD


def _runs_a_task(frame: FrameType | None) -> bool:
    """An executor's thread works for whoever submitted the task, whoever started it."""
    places = ((each.f_globals.get("__name__"), each.f_code.co_name) for each in frames_from(frame))
    return ("concurrent.futures.thread", "run") in places


def _reaches(frame: FrameType, wanted: set[Hashable], sources: SourceFiles) -> bool:
    roots: list[object] = []
    for each in frames_from(frame):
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


class _WalkThroughCalls(WalkFromModules):
    """It also follows the globals that the user's functions use, since a thread may call those functions."""

    def __init__(self, wanted: set[Hashable], sources: SourceFiles) -> None:
        super().__init__(wanted, _MOST_STEPS, functools.partial(_is_user_or_library, sources))
        self._sources = sources

    def expander(self, cls: type) -> Expander:
        expand = super().expander(cls)
        return functools.partial(_with_globals, expand, self._sources) if cls is FunctionType else expand


def _is_user_or_library(sources: SourceFiles, module: str) -> bool:
    file = attributes(sys.modules.get(module)).get("__file__")
    return type(file) is str and sources.code_origin(file) in (CodeOrigin.USER, CodeOrigin.LIBRARY)


def _with_globals(expand: Expander, sources: SourceFiles, function: FunctionType) -> Iterable[object]:
    is_users = sources.code_origin(function.__code__.co_filename) is CodeOrigin.USER
    return [*expand(function), *(_named_globals(function.__code__, function.__globals__) if is_users else ())]
