"""Child processes, zombies and orphans."""

import collections
import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from pytest_torchguard.kinds.fd.native import NativeCalls
from pytest_torchguard.model import counted
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.unmocked import unmocked, wait_until
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.globs import path_glob
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.release import NotReleased, within_time_limit
from pytest_torchguard.tracking.singletons import is_singleton
from pytest_torchguard.tracking.tracked import CompositeType, Creation, Description, PartType, Tracked

if TYPE_CHECKING:
    from pytest_torchguard.system.process_tree import ProcessTree

__tracebackhide__ = True

_POPEN = subprocess.Popen  # a test may replace it
_SECONDS_TO_GO = 2.0


class LiveProcess(Tracked):
    kind = "process"
    part_type = PartType.PROCESS
    _tree: "ProcessTree | None" = None

    def __init__(
        self, context: TrackerContext, pid: int, started_by: float, creation: Creation, *, is_orphan: bool = False
    ) -> None:
        self._context = context
        self._pid = pid
        self._is_orphan = is_orphan
        #: A process that has this pid and began later is another one.
        self._started_by = started_by
        self.creation = creation

    def alive(self) -> bool:
        system = self._context.system
        info = system.process(self._pid)
        if info is None or info.started > self._started_by:
            return False
        # If we did not see it start, it may have been found before its exec, and turn out to be a singleton.
        return bool(self.creation.stack) or not is_singleton(system.command(self._pid))

    def describe(self) -> Description:
        system, pid = self._context.system, self._pid
        info, command = system.process(pid), system.command(pid)
        composite = self.creation.composite
        if composite and composite.type.process_noun:
            return Description(command, "process", "process", "still alive", str(pid), "pid")
        if info and info.zombie:
            return Description(command, "zombie", "child process", "dead but never waited for", str(pid), "pid")
        # A forked Process has our own command line, which says nothing.
        name = composite.attributes().get("_name") if composite else None
        label = f"pid {pid}: {name or command}"
        # Only the program's name is the same in every run, and Python's says too little.
        program = command.partition(" ")[0]
        glob = "" if "python" in program.lower() or name else f"{path_glob(program)}*"
        if self._is_orphan or (info and info.parent == self._context.options.reaper):
            return Description(command, "orphan", "detached process", "still running", label, name_glob=glob)
        children = len(system.children_of(pid))
        details = (("parent of", counted(children, "more process")),) if children else ()
        return Description(command, "process", "child process", "still running", label, details=details, name_glob=glob)

    def may_end(self, threads_at_work: bool) -> bool:
        # A child of ours stays, as a zombie at least, until someone waits for it.
        info = self._context.system.process(self._pid)
        if info is None or info.parent != unmocked.getpid():
            return True
        return _sigchld_may_reap() or threads_at_work

    def handles(self) -> Iterable[Hashable]:
        return [("number", self._pid)]

    def after_exit(self) -> Tracked | None:
        info, composite = self._context.system.process(self._pid), self.creation.composite
        return None if (info and info.zombie) or (composite and composite.type.ends_with_parent) else self

    def before_release(self) -> None:
        from pytest_torchguard.system.process_tree import ProcessTree  # it needs psutil, which is slow to import

        self._tree = ProcessTree([self._pid])  # once the process has ended, nothing leads to its children

    def release(self) -> str:
        done = self._tree.end() if self._tree else ""
        if not self.alive():
            return done
        if not wait_until(self._reap, _SECONDS_TO_GO):
            raise NotReleased("it was sent SIGKILL, and has not gone yet")
        return done or "waited for it"

    def _reap(self) -> bool:
        """Returns whether it is gone. Its own object gets the first try, so that this learns the exit status."""
        popen = self.creation.composite.ref() if self.creation.composite else None
        if isinstance(popen, _POPEN):
            popen.poll()
        info = self._context.system.process(self._pid)
        for package in filter(None, map(sys.modules.get, MULTIPROCESSING)):
            package.active_children()  # this waits for those that have ended
        if info and info.zombie and self.alive() and hasattr(os, "WNOHANG"):
            with contextlib.suppress(ChildProcessError):  # it is for its own parent to wait for it
                os.waitpid(self._pid, os.WNOHANG)
        return not self.alive()


def _sigchld_may_reap() -> bool:
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else signal.SIG_DFL
    return handler is not signal.SIG_DFL and not getattr(handler, "__module__", "").startswith("torch.")


class Processes(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._started: dict[int, LiveProcess] = {}
        self._children = set(context.system.children())
        self._orphans = set(self._list_orphans())
        #: Recent starts with their times, from which an orphan's ancestor is inferred.
        self._starts: collections.deque[tuple[float, Creation]] = collections.deque(maxlen=256)
        self._elsewhere: set[int] = set()  # children of other threads, which may yet pass to the main one

        context.processes.forking.add("process", self._forking)
        context.processes.spawned.add("process", self._spawned)

    def _spawned(self, pid: int, popen: Any) -> None:
        if popen is not None:
            self.context.system.note_child(popen)
        if info := self.context.system.process(pid):
            creation = self.context.creation()
            self._starts.append((info.started, creation))
            self._started_as(creation, pid)

    def _forking(self) -> Callable[[int], None]:
        # Read the stack before the fork: afterwards, each object that we touch costs the copy of a page.
        creation = self.context.creation()
        # Loaders fork often, and the clock is far cheaper than asking for the child's start time.
        self._starts.append((self.context.system.now()[0], creation))
        return functools.partial(self._started_as, creation)

    def _started_as(self, creation: Creation, pid: int) -> None:
        context = self.context
        self._started[pid] = LiveProcess(context, pid, context.system.now()[1], creation)
        if unmocked.get_ident() != context.test_thread:
            self._elsewhere.add(pid)

    def _list_orphans(self) -> list[int]:
        return self.context.system.orphans(self.context.options.reaper)

    def level(self) -> int:
        return sum(1 + len(self.context.system.children_of(pid)) for pid in self._children | self._elsewhere)

    def poll(self) -> Iterable[Tracked]:
        children = self.context.system.children()
        if not (children or self._starts or self._children or self._started):
            return ()
        started, self._started = self._started, {}
        unrecorded = set(children).difference(self._children, started, self._elsewhere)
        self._children = set(children)
        self._elsewhere = {pid for pid in self._elsewhere - self._children if self.context.system.process(pid)}
        return itertools.chain(started.values(), self._native(unrecorded), self._new_orphans())

    def _native(self, pids: set[int]) -> Iterator[Tracked]:
        context = self.context
        for pid in pids:
            if is_singleton(context.system.command(pid)):
                context.shared(NativeCalls).singleton_started = True
            elif info := context.system.process(pid):
                yield LiveProcess(context, pid, info.started, Creation(context.current))

    def _new_orphans(self) -> Iterator[Tracked]:
        """An orphan is an owner's only if that owner had started a process by the time it began."""
        context = self.context
        while self._starts and not self._starts[0][1].scope.open:
            self._starts.popleft()
        known, self._orphans = self._orphans, set(self._list_orphans())
        for pid in self._orphans - known:
            info = context.system.process(pid)
            if info is None or info.zombie or is_singleton(context.system.command(pid), orphan=True):
                continue
            for time, creation in reversed(self._starts.copy()):
                if creation.scope is context.current and time <= info.started:
                    yield LiveProcess(
                        context, pid, info.started, Creation(creation.scope, creation.stack), is_orphan=True
                    )
                    break


def _executor_is_running(executor: dict[str, Any]) -> bool:
    in_loky = getattr(executor.get("_flags"), "shutdown", None)
    return executor.get("_shutdown_thread", in_loky) is False


def _stop_pool(pool: Any) -> str:
    within_time_limit(lambda: (pool.terminate(), pool.join()))
    return "terminated the Pool"


def _stop_executor(executor: Any) -> str:
    executor.shutdown(wait=False)  # its tasks may never finish, so its workers are ended next
    return "shut the executor down"


def _stop_manager(manager: Any) -> str:
    within_time_limit(manager.shutdown)
    return "shut the Manager down"


_MANAGER = CompositeType(
    "manager",
    "Manager",
    "Use `with Manager() as manager:`, or call manager.shutdown().",
    ("multiprocess*.managers:start",),
    process_noun="Manager process",
    running=lambda manager: getattr(manager.get("_state"), "value", None) == 1,
    release=_stop_manager,
    keeps_pipes=True,
)
_EXECUTOR_MODULES = ("concurrent.futures.process", "*loky.process_executor")
_EXECUTOR_METHODS = ("__init__", "submit", "_adjust_process_count")

KIND = Kind(
    "process",
    Processes,
    uses=("thread",),
    action="started",
    timeline_title="Processes",
    kept_on_self="fail",
    in_children="tasks",  # what a child leaves at its exit is seen as an orphan
    advice={
        "process": "Stop it and wait for it: process.terminate(), then process.wait().",
        "zombie": "Wait for it: process.wait(), or os.waitpid(pid, 0).",
        "orphan": (
            "It outlived the process that started it. Stop it with os.kill(pid, SIGTERM), or start its "
            "parent with start_new_session=True and stop them all with os.killpg()."
        ),
    },
    composites=(
        CompositeType(
            "pool",
            "Pool",
            "Use `with Pool(...) as pool:`, or call pool.terminate() and pool.join().",
            ("multiprocess*.pool:__init__",),
            process_noun="Pool worker",
            thread_noun="Pool worker",
            running=lambda pool: pool.get("_state") == "RUN",
            release=_stop_pool,
            ends_with_parent=True,
            reusable=True,
            keeps_pipes=True,
        ),
        CompositeType(
            "executor",
            "ProcessPoolExecutor",
            "Use `with ... as executor:`, or call executor.shutdown().",
            tuple(f"{module}:{method}" for module in _EXECUTOR_MODULES for method in _EXECUTOR_METHODS),
            process_noun="ProcessPoolExecutor worker",
            thread_noun="ProcessPoolExecutor thread",
            running=_executor_is_running,
            release=_stop_executor,
            reusable=True,
            keeps_pipes=True,
        ),
        _MANAGER,
        _MANAGER._replace(methods=("multiprocess*.managers:_connect",), delegate="_manager"),
        CompositeType(
            "popen",
            "Popen",
            "Use `with Popen(...) as process:`, or call process.communicate(), which closes its pipes.",
            ("subprocess:__init__",),
            plain_processes=True,
        ),
        CompositeType(
            "mp_process",
            "Process",
            "Call process.join(), after process.terminate() if it won't end.",
            ("multiprocess*.process:start",),
            keeps_pipes=True,
        ),
    ),
)
