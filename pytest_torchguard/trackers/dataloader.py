"""What is particular to DataLoader workers: their sudden death, and the batches that they leave.

The workers themselves are the process tracker's, and `makers.py` bundles them.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import exists, unmocked
from pytest_torchguard.trackers.base import Facts, Rank, Suspect
from pytest_torchguard.trackers.births import Birth, Whole
from pytest_torchguard.trackers.makers import LOADER
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True

_FATAL = {signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, getattr(signal, "SIGKILL", signal.SIGTERM)}
_SECONDS_TO_DIE = 1.0
_PEEK = getattr(os, "WEXITED", 0) | getattr(os, "WNOHANG", 0) | getattr(os, "WNOWAIT", 0)
_EXITED = getattr(os, "CLD_EXITED", 1)


@dataclass
class _Worker:
    loader: Whole
    birth: Birth
    stopped_by: Birth | None = None


class DeadWorker(Suspect):
    kind = "teardown"

    def __init__(self, pid: int, status: int | None, loader: Whole, birth: Birth) -> None:
        self._pid = pid
        self._status = status
        self._loader = loader
        self.birth = birth

    def alive(self) -> bool:
        return self._loader.running()  # it matters only while someone can still read from the loader

    def describe(self) -> Facts:
        if self._status is None:
            how = "died"
        elif self._status < 0:
            how = f"was killed by {signal.Signals(-self._status).name}"
        else:
            how = f"exited with status {self._status}"
        summary = f"worker {self._pid} of a live DataLoader {how}"
        return Facts("worker_died", "worker_died", summary=summary)


class UnreadBatch(Suspect):
    kind = "shm"
    rank = Rank.MEMORY
    held = False

    def __init__(self, path: str, birth: Birth) -> None:
        self._path = path
        self.birth = birth

    def alive(self) -> bool:
        return exists(self._path)

    def describe(self) -> Facts:
        doubt = "torch removes such files when the process ends"
        return Facts(self._path, "unread_batch", "prefetched batch file", "left", self._path, doubt=doubt)


class DataLoaders:
    kinds: tuple[str, ...] = ("dataloader", "teardown", "shm")

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._workers: dict[int, _Worker] = {}
        scene.process_listeners.append(self._process_started)
        scene.shields.append(self._internals)
        scene.patches.wrap(os, "kill", self._wrap_kill)

    def _process_started(self, pid: int, birth: Birth) -> None:
        if birth.whole and birth.whole.maker is LOADER:
            self._workers[pid] = _Worker(birth.whole, birth)

    def _wrap_kill(self, kill: Call) -> Call:
        def killing(pid: int, number: int) -> None:
            if number in _FATAL and (worker := self._workers.get(pid)):
                worker.stopped_by = self._scene.birth()

        def wrapper(pid: int, number: int, /) -> Any:
            # Before the call, because torch's SIGCHLD handler may raise right after it.
            self._scene.patches.notify("dataloader", killing, pid, number)
            return kill(pid, number)

        return wrapper

    def _internals(self) -> list[object]:
        """If the collector finalizes these before their iterator, it stalls 5 s for each worker."""
        names = "_index_queues", "_worker_result_queue", "_workers_done_event", "_workers"
        loaders = {worker.loader for worker in list(self._workers.values())}
        return [loader.attributes().get(name) for loader in loaders for name in names]

    def poll(self) -> Iterable[Suspect]:
        if not self._workers:
            return ()
        ended = {pid: worker for pid, worker in list(self._workers.items()) if self._has_ended(pid, worker)}
        for pid in ended:
            del self._workers[pid]
        return [*self._deaths(ended), *self._unread_batches(ended)] if ended else ()

    def _has_ended(self, pid: int, worker: _Worker) -> bool:
        # Let a signal take effect, or the death would fall into the next test.
        deadline = unmocked.monotonic() + _SECONDS_TO_DIE
        while self._running(pid):
            if worker.stopped_by is None:
                return False
            if unmocked.monotonic() > deadline:
                worker.stopped_by = None
            unmocked.sleep(0.002)
        return True

    def _running(self, pid: int) -> bool:
        if hasattr(unmocked, "waitid"):
            try:
                return _peek_status(pid) is None
            except ChildProcessError:
                pass  # reaped, or a child of the fork server
        info = self._scene.system.process(pid)
        return info is not None and not info.zombie

    def _deaths(self, ended: dict[int, _Worker]) -> Iterator[Suspect]:
        for pid, worker in ended.items():
            loader = worker.loader.attributes()
            if not worker.loader.running():
                continue
            for process, expected in zip(loader["_workers"], loader.get("_workers_status", ()), strict=False):
                if process.pid != pid:
                    continue
                status = _exit_status(process)
                # The worker of an exhausted IterableDataset is dismissed, and exits with 0.
                if expected or status or worker.stopped_by:
                    stack = worker.stopped_by.stack if worker.stopped_by else ()
                    yield DeadWorker(pid, status, worker.loader, Birth(self._scene.current, stack))

    def _unread_batches(self, ended: dict[int, _Worker]) -> Iterator[Suspect]:
        # Under the file_system strategy, torch names each file after the process that made it.
        for path in self._scene.system.unmapped_segments(tuple(f"torch_{pid}_" for pid in ended)):
            birth = ended[int(path.split("_")[1])].birth
            yield UnreadBatch(path, Birth(birth.tenure, birth.stack))


def _peek_status(pid: int) -> int | None:
    """A child's exit status, or None while it runs. It is not reaped: that is torch's business."""
    result = unmocked.waitid(1, pid, _PEEK)  # P_PID
    if result is None:
        return None
    return result.si_status if result.si_code == _EXITED else -result.si_status


def _exit_status(process: Any) -> int | None:
    try:
        return _peek_status(process.pid)
    except (ChildProcessError, AttributeError):
        return process.exitcode  # type: ignore[no-any-return]
