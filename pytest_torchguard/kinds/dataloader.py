"""DataLoader workers: what makes them one loader, their sudden death, and the batches that they leave.

The process tracker finds the workers. The composite `LOADER` joins them with their pipes and threads in one finding.
"""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_torchguard.heap.handles import objects_that_store
from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.unmocked import exists, unmocked, wait_until
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import MOST_CAUSES, Explanation, Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.release import NotReleased, within_time_limit
from pytest_torchguard.tracking.tracked import Composite, CompositeType, Creation, Description, PartType, Tracked

__tracebackhide__ = True

_FATAL = {signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT, getattr(signal, "SIGKILL", signal.SIGTERM)}
_SECONDS_TO_DIE = 1.0
_SECONDS_TO_STOP = 3.0
_PEEK = getattr(os, "WEXITED", 0) | getattr(os, "WNOHANG", 0) | getattr(os, "WNOWAIT", 0)
_EXITED = getattr(os, "CLD_EXITED", 1)


def _stop_workers(iterator: Any) -> str:
    # With persistent_workers, the loader would use this iterator again. Without it, it starts new workers.
    for loader in objects_that_store(iterator):
        if vars(loader).get("_iterator") is iterator and "persistent_workers" in vars(loader):
            loader._iterator = None
    # If a worker is stuck and has to be killed, torch's SIGCHLD handler must not raise in some later test.
    if vars(iterator).get("_worker_pids_set"):
        sys.modules["torch"]._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    within_time_limit(iterator._shutdown_workers, _SECONDS_TO_STOP)
    return "stopped the workers. The loader starts new ones when it is next used"


LOADER = CompositeType(
    "dataloader",
    "DataLoader iterator",
    "Drop the iterator or run it to its end. With persistent_workers, drop the loader.",
    # Recognised by its code, because torchdata and others carry their own copy of torch's iterator.
    is_method=lambda code: code.co_name == "__init__" and "_index_queues" in code.co_names,
    process_noun="DataLoader worker",
    thread_noun="DataLoader thread",
    kind="dataloader",
    running=lambda loader: not loader.get("_shutdown"),
    release=_stop_workers,
    keeps_pipes=True,
    ends_with_parent=True,
    guards_processes=False,  # what they keep between epochs is no leak
    buffers=("_task_info", "_data_queue", "_dataset"),
    # If the collector finalizes these before their iterator, it stalls 5 s for each worker.
    keep_during_gc=("_index_queues", "_worker_result_queue", "_workers_done_event", "_workers"),
    leftover_warn_reason="the loader is gone, and only torch's own exit hook keeps these",
)


@dataclass
class _Worker:
    loader: Composite
    creation: Creation
    stopped_by: Creation | None = None


class DeadWorker(Tracked):
    kind = "teardown"

    def __init__(self, pid: int, status: int | None, loader: Composite, creation: Creation) -> None:
        self.pid = pid
        self._status = status
        self._loader = loader
        self.creation = creation

    def alive(self) -> bool:
        return self._loader.running()  # it matters only while someone can still read from the loader

    def describe(self) -> Description:
        if self._status is None:
            how = "died"
        elif self._status < 0:
            how = f"was killed by {signal.Signals(-self._status).name}"
        else:
            how = f"exited with status {self._status}"
        summary = f"worker {self.pid} of a live DataLoader {how}"
        return Description("worker_died", "worker_died", summary=summary, action="stopped")

    def counted_as(self) -> Composite:
        return self._loader


class UnreadBatch(Tracked):
    kind = "shm"
    part_type = PartType.MEMORY
    holdable = False

    def __init__(self, path: str, creation: Creation) -> None:
        self._path = path
        self.creation = creation

    def alive(self) -> bool:
        return exists(self._path)

    def describe(self) -> Description:
        warn_reason = "torch removes such files when the process ends"
        return Description(
            self._path, "unread_batch", "prefetched batch file", "left", self._path, warn_reason=warn_reason
        )

    def counted_as(self) -> None:
        return None

    def release(self) -> str:
        raise NotReleased("torch_shm_manager still counts on it")


class DataLoaders(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._workers: dict[int, _Worker] = {}
        context.processes.process_starting.add("dataloader", self._starting)
        context.processes.signalling.add("dataloader", self._signalling)
        context.imports.when_loaded("dataloader", "torch._utils", self._patch_reraise)

    def _patch_reraise(self, utils: Any) -> None:
        # It raises a worker's error from a local variable, which makes a cycle (pytorch torch/_utils.py).
        self.context.patches.before("dataloader", utils.ExceptionWrapper, "reraise", self.context.note_error)

    def _starting(self, process: object) -> Callable[[int], None] | None:
        creation = self.context.creation()
        if not (loader := creation.composite) or loader.type is not LOADER:
            return None
        return lambda pid: self._workers.update({pid: _Worker(loader, creation)})

    def _signalling(self, pid: int, number: int) -> None:
        if number in _FATAL and (worker := self._workers.get(pid)):
            worker.stopped_by = self.context.creation()

    def poll(self) -> Iterable[Tracked]:
        ended = {pid: worker for pid, worker in list(self._workers.items()) if self._has_ended(pid, worker)}
        found = [*self._deaths(ended), *self._unread_batches(ended)] if ended else []
        for pid in ended:
            del self._workers[pid]
        return found

    def _has_ended(self, pid: int, worker: _Worker) -> bool:
        # Let a signal take effect, or the death would fall into the next test.
        if worker.stopped_by and not wait_until(lambda: not self._running(pid), _SECONDS_TO_DIE):
            worker.stopped_by = None
        return not self._running(pid)

    def _running(self, pid: int) -> bool:
        if hasattr(unmocked, "waitid"):
            try:
                return _peek_status(pid) is None
            except ChildProcessError:
                pass  # reaped, or a child of the fork server
        return is_running(self.context.system, pid)

    def _deaths(self, ended: dict[int, _Worker]) -> Iterator[Tracked]:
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
                    yield DeadWorker(pid, status, worker.loader, Creation(self.context.current, stack))

    def _unread_batches(self, ended: dict[int, _Worker]) -> Iterator[Tracked]:
        # Under the file_system strategy, torch names each file after the process that made it.
        for path in self.context.system.unmapped_segments(tuple(f"torch_{pid}_" for pid in ended)):
            creation = ended[int(path.split("_")[1])].creation
            yield UnreadBatch(path, Creation(creation.scope, creation.stack))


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


def _explain_dead_worker(failure: Failure) -> Iterator[str]:
    yield "A DataLoader worker went away while the loader still needed it."
    deaths = failure.past(DeadWorker)
    pids = {int(pid) for pid in re.findall(r"\d+", " ".join(re.findall(r"pid(?:\(s\))? ([\d, ]+)", failure.text)))}
    deaths = [death for death in deaths if death.pid in pids][:MOST_CAUSES] if pids else deaths[:1]
    for death in deaths:
        yield f"During {failure.owner_of(death)}, {death.describe().summary}."
        if line := failure.line_of(death):
            yield f"It was stopped at {line}."
    if not deaths:
        yield "Look for code that stops a worker, such as a __del__ of a copied wrapper, or an OOM kill."


def _explain_inherited_iterator(failure: Failure) -> Iterator[str]:
    yield "A forked child inherited a live DataLoader iterator, and tried to stop workers that are not its own."
    yield "Drop the iterator before forking."
    workers = {item.creation.composite: item for item in failure.past(Tracked) if item.part_type is PartType.PROCESS}
    running = [worker for loader, worker in workers.items() if loader and loader.type is LOADER and loader.running()]
    for worker in running[:MOST_CAUSES]:
        yield f"An iterator is alive that was started by {failure.owner_and_line(worker)}."


KIND = Kind(
    "dataloader",
    DataLoaders,
    uses=("thread", "process"),
    action="started",
    kept_on_self="fail",
    in_children="tasks",
    composites=(LOADER,),
    explanations=(
        Explanation(r"can only test a child process", _explain_inherited_iterator),
        Explanation(
            r"DataLoader worker .*(exited unexpectedly|is killed by signal)",
            _explain_dead_worker,
            raised_in=("rebuild_storage_fd", (ConnectionError, FileNotFoundError, EOFError)),
        ),
    ),
)
