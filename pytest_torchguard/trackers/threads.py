"""Python threads. Native thread pools never show up here."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Facts, Rank, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True


class LiveThread(Suspect):
    kind = "thread"
    rank = Rank.THREAD

    def __init__(self, thread: threading.Thread, birth: Birth) -> None:
        self._thread = weakref.ref(thread)
        self.birth = birth

    def alive(self) -> bool:
        thread = self._thread()
        return thread is not None and threading.Thread.is_alive(thread)

    def describe(self) -> Facts:
        thread = self._thread()
        name = thread.name if thread is not None else ""
        subject = "timer" if isinstance(thread, threading.Timer) else "thread"
        return Facts(name, subject, "thread", "still running", repr(name))

    def may_end(self, threads_at_work: bool) -> bool:
        return threads_at_work

    def handles(self) -> Iterable[Hashable]:
        thread = self._thread()
        return [] if thread is None else [id(thread)]


class Threads:
    # Every kind needs to know whose thread made a thing.
    kinds: tuple[str, ...] = ("thread", "dataloader", "process", "fd", "shm", "exit")

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._started: list[LiveThread] = []
        scene.gauges["thread"] = lambda: len(unmocked.threads())
        scene.patches.wrap(threading.Thread, "start", self._wrap_start)

    def _wrap_start(self, start: Call) -> Call:
        def wrapper(thread: threading.Thread, *args: Any, **kwargs: Any) -> Any:
            # Before the start, because the new thread may create something at once.
            self._scene.patches.notify("thread", self._starting, thread)
            return start(thread, *args, **kwargs)

        return wrapper

    def _starting(self, thread: threading.Thread) -> None:
        if thread not in self._scene.births.of_threads:
            birth = self._scene.births.of_threads[thread] = self._scene.birth()
            self._started.append(LiveThread(thread, birth))

    def poll(self) -> Iterable[Suspect]:
        started, self._started = self._started, []
        return started
