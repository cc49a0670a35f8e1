"""Child processes, zombies and orphans."""

from __future__ import annotations

import collections
import os
import signal
import subprocess
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.model import counted
from pytest_torchguard.system.patching import Call, forward
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Facts, Rank, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.scene import Scene
from pytest_torchguard.trackers.singletons import is_singleton

__tracebackhide__ = True


class LiveProcess(Suspect):
    kind = "process"
    rank = Rank.PROCESS

    def __init__(self, scene: Scene, pid: int, started_by: float, birth: Birth) -> None:
        self._scene = scene
        self._pid = pid
        #: A process that has this pid and began later is another one.
        self._started_by = started_by
        self.birth = birth

    def alive(self) -> bool:
        system = self._scene.system
        info = system.process(self._pid)
        if info is None or info.started > self._started_by:
            return False
        # One whose start was not seen may have had no command line of its own yet when it was found.
        return bool(self.birth.stack) or not is_singleton(system.command(self._pid))

    def describe(self) -> Facts:
        system, pid = self._scene.system, self._pid
        info, command = system.process(pid), system.command(pid)
        if self.birth.whole and self.birth.whole.maker.member:
            return Facts(command, "process", "process", "still alive", f"pid {pid}")
        if info and info.zombie:
            return Facts(command, "zombie", "child process", "dead but never waited for", f"pid {pid}")
        # A forked Process has our own command line, which says nothing.
        name = self.birth.whole.attributes().get("_name") if self.birth.whole else None
        label = f"pid {pid}: {name or command}"
        if info and info.parent == self._scene.reaper:
            return Facts(command, "orphan", "detached process", "still running", label)
        children = len(system.children_of(pid))
        details = (("parent of", counted(children, "more process")),) if children else ()
        return Facts(command, "process", "child process", "still running", label, details=details)

    def may_end(self, threads_at_work: bool) -> bool:
        # A child of ours stays, as a zombie at least, until someone waits for it.
        info = self._scene.system.process(self._pid)
        if info is None or info.parent != unmocked.getpid():
            return True
        return _sigchld_may_reap() or threads_at_work

    def handles(self) -> Iterable[Hashable]:
        return [("number", self._pid)]


def _sigchld_may_reap() -> bool:
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else signal.SIG_DFL
    return handler is not signal.SIG_DFL and not getattr(handler, "__module__", "").startswith("torch.")


class Processes:
    kinds: tuple[str, ...] = ("process", "dataloader", "teardown")

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._started: dict[int, LiveProcess] = {}
        self._children = set(scene.system.children())
        self._orphans = set(self._list_orphans())
        #: Recent starts with their times, from which an orphan's ancestor is inferred.
        self._starts: collections.deque[tuple[float, Birth]] = collections.deque(maxlen=256)
        self._elsewhere: set[int] = set()  # children of other threads, which may yet pass to the main one
        scene.gauges["process"] = self._count

        patches = scene.patches
        for name in "fork", "forkpty":
            patches.wrap(os, name, self._wrap_fork)
        patches.wrap(os, "system", self._wrap_system)
        for name in "posix_spawn", "posix_spawnp":
            patches.after("process", os, name, lambda pid, *args, **kwargs: self._record(pid))
        patches.after("process", subprocess.Popen, "_execute_child", self._record_popen)
        for package in "multiprocessing", "multiprocess":
            scene.imports.when_loaded("process", f"{package}.popen_forkserver", self._patch_fork_server)
            scene.imports.when_loaded("process", f"{package}.util", self._patch_spawn)

    def _patch_fork_server(self, popen_forkserver: Any) -> None:
        self._scene.patches.after("process", popen_forkserver.Popen, "_launch", self._record_popen)

    def _patch_spawn(self, util: Any) -> None:
        self._scene.patches.after("process", util, "spawnv_passfds", lambda pid, *args: self._record(pid))

    def _wrap_fork(self, fork: Call) -> Call:
        notify = self._scene.patches.notify

        def wrapper() -> Any:
            # Read first: right after a fork, both processes are busy copying pages.
            birth = notify("process", self._starting)
            result = forward(fork)  # Python 3.12 warns here if there are threads
            if birth:
                notify("process", self._started_as, result if isinstance(result, int) else result[0], birth)
            return result

        return wrapper

    def _wrap_system(self, system: Call) -> Call:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._scene.patches.notify("process", self._starting)
            return system(*args, **kwargs)

        return wrapper

    def _record_popen(self, result: None, popen: Any, *args: object, **kwargs: object) -> None:
        if isinstance(popen.pid, int):  # not under a mock
            self._record(popen.pid)

    def _record(self, pid: int) -> None:
        if info := self._scene.system.process(pid):
            birth = self._scene.birth()
            self._starts.append((info.started, birth))
            self._started_as(pid, birth)

    def _starting(self) -> Birth:
        # Loaders fork often, and the clock is far cheaper than asking for the child's start time.
        birth = self._scene.birth()
        self._starts.append((self._scene.system.now()[0], birth))
        return birth

    def _started_as(self, pid: int, birth: Birth) -> None:
        scene = self._scene
        self._started[pid] = LiveProcess(scene, pid, scene.system.now()[1], birth)
        if unmocked.get_ident() != scene.runner:
            self._elsewhere.add(pid)
        for listener in scene.process_listeners:
            listener(pid, birth)

    def _list_orphans(self) -> list[int]:
        reaper = self._scene.reaper
        return self._scene.system.children_of(reaper) if reaper else []

    def _count(self) -> int:
        return sum(1 + len(self._scene.system.children_of(pid)) for pid in self._children | self._elsewhere)

    def poll(self) -> Iterable[Suspect]:
        children = self._scene.system.children()
        if not (children or self._starts or self._children or self._started):
            return ()
        self._scene.patches.stirred = True  # an orphan may yet appear, with no call and no child to show for it
        started, self._started = self._started, {}
        unrecorded = set(children).difference(self._children, started, self._elsewhere)
        self._children = set(children)
        self._elsewhere = {pid for pid in self._elsewhere - self._children if self._scene.system.process(pid)}
        return [*started.values(), *self._native(unrecorded), *self._new_orphans()]

    def _native(self, pids: set[int]) -> Iterator[Suspect]:
        scene = self._scene
        for pid in pids:
            if is_singleton(scene.system.command(pid)):
                scene.singleton_started = True
            elif info := scene.system.process(pid):
                yield LiveProcess(scene, pid, info.started, Birth(scene.current))

    def _new_orphans(self) -> Iterator[Suspect]:
        """An orphan is an owner's only if that owner had started a process by the time it began."""
        scene = self._scene
        while self._starts and not self._starts[0][1].tenure.open:
            self._starts.popleft()
        known, self._orphans = self._orphans, set(self._list_orphans())
        for pid in self._orphans - known:
            info = scene.system.process(pid)
            if info is None or info.zombie or is_singleton(scene.system.command(pid)):
                continue
            for time, birth in reversed(self._starts.copy()):
                if birth.tenure is scene.current and time <= info.started:
                    yield LiveProcess(scene, pid, info.started, Birth(birth.tenure, birth.stack))
                    break
