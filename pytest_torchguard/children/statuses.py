"""Recording how each guarded child ended. Only its parent learns that, and only when the user's code waits for it."""

import contextlib
import os
import stat
import subprocess
from typing import Any, NamedTuple

from pytest_torchguard.children.records import CHECK, ChildOptions, Ended, Piped, Signalled, WaitTimedOut
from pytest_torchguard.system.backend import Backend
from pytest_torchguard.system.exits import SIGNATURES
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import Identity, file_identity, unmocked
from pytest_torchguard.tracking.context import TrackerContext

__tracebackhide__ = True

_MOST_BYTES = 65536


class StderrPosition(NamedTuple):
    """Where a child's stderr stood when its work ended. The rest is read from there, so nothing is redirected."""

    identity: Identity
    path: str
    offset: int

    @classmethod
    def now(cls, system: Backend) -> "StderrPosition | None":
        """None unless stderr is a file, as it is under pytest's capture."""
        with contextlib.suppress(OSError):
            status = unmocked.fstat(2)
            if stat.S_ISREG(status.st_mode):
                return cls((status.st_dev, status.st_ino), system.target(2), status.st_size)
        return None

    def read_rest(self, system: Backend) -> str:
        # A temporary file has no path, but then this process has it open too.
        ours = [f"/dev/fd/{fd}" for fd in system.descriptors() if file_identity(fd) == self.identity]
        for path in *ours, self.path:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(unmocked.close, fd := unmocked.open(path, os.O_RDONLY | os.O_NONBLOCK))
                if file_identity(fd) == self.identity:
                    return unmocked.pread(fd, _MOST_BYTES, self.offset).decode(errors="replace")
        return ""


class StatusRecorder:
    def __init__(self, context: TrackerContext, options: ChildOptions) -> None:
        self._context = context
        self._options = options
        self._to_parent = options.to_parent()
        #: The pids of the children that were given a config, and whether each is still running.
        self._followed: dict[int, bool] = {}

        for event in context.processes.process_ended, context.processes.waited_for:
            event.add(CHECK, self._ended)
        context.processes.signalling.add(CHECK, self._signalled)
        # `run` and `check_output` end in `communicate`, which takes a timeout too (cpython Lib/subprocess.py).
        context.patches.after(CHECK, subprocess.Popen, "communicate", self._communicated)
        for name in "wait", "communicate":
            context.patches.wrap(subprocess.Popen, name, self._wrap_wait)
        for package in MULTIPROCESSING:
            context.imports.when_loaded(CHECK, f"{package}.process", self._patch_join)

    def follow(self, pid: int) -> None:
        self._followed[pid] = True

    def _patch_join(self, module: Any) -> None:
        # It returns in silence when its time is up (cpython Lib/multiprocessing/process.py).
        self._context.patches.after(CHECK, module.BaseProcess, "join", self._joined)

    def _ended(self, pid: int, status: int) -> None:
        if self._followed.get(pid):
            self._followed[pid] = False
            self._to_parent.append(Ended(pid, status, stderr_at_exit(pid, self._options, self._context.system)))

    def _signalled(self, pid: int, number: int) -> None:
        if self._followed.get(pid):
            self._to_parent.append(Signalled(pid))

    def _communicated(self, output: tuple[Any, Any], popen: Any, *args: object, **kwargs: object) -> None:
        text = output[0] if output[1] is None else output[1]  # stderr may have been joined to stdout
        if text and popen.pid in self._followed:
            tail = text[-_MOST_BYTES:] if isinstance(text, str) else text[-_MOST_BYTES:].decode(errors="replace")
            if popen.returncode or any(each.words and each.words in tail for each in SIGNATURES):
                self._to_parent.append(Piped(popen.pid, tail))

    def _joined(self, result: None, process: Any, *args: object, **kwargs: object) -> None:
        self._timed_out(process.pid)

    def _wrap_wait(self, wait: Call) -> Call:
        def wrapper(popen: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return wait(popen, *args, **kwargs)
            except subprocess.TimeoutExpired:
                self._context.patches.notify(CHECK, self._timed_out, popen.pid)
                raise

        return wrapper

    def _timed_out(self, pid: int) -> None:
        if self._followed.get(pid):
            self._to_parent.append(WaitTimedOut(pid, unmocked.monotonic()))


def stderr_at_exit(pid: int, options: ChildOptions, system: Backend) -> str:
    mailbox = options.mailbox(pid)
    position: StderrPosition | None = mailbox.last("stderr position")
    return position.read_rest(system) if position else ""
