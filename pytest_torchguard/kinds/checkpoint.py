"""Checkpoints that are unfinished, cut short, or written by two savers at once.

Each save writes its beginning and end to a journal that forked children inherit. No checkpoint is read.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.patching import Call, unpatched
from pytest_torchguard.system.unmocked import OwnDescriptor, unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import MOST_CAUSES, Explanation, Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Tracked

__tracebackhide__ = True

_APPENDING = os.O_RDWR | os.O_APPEND
_WriterRef = weakref.ref[Any] | None


class Journal:
    """A file without a name, which this process and its forks all write, and this process reads."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            fd = unpatched(os.memfd_create)("torchguard")
            self._file = OwnDescriptor(f"/proc/self/fd/{fd}", _APPENDING)
            unmocked.close(fd)
        else:
            fd, path = tempfile.mkstemp(prefix="torchguard-")
            unmocked.close(fd)
            if sys.platform == "win32":  # an open file can't be unlinked there, but can go when it is closed
                self._file = OwnDescriptor(path, _APPENDING | os.O_BINARY | os.O_TEMPORARY)
            else:
                self._file = OwnDescriptor(path, _APPENDING)
                os.unlink(path)
        self._read_to = 0

    def write(self, entry: list[Any]) -> None:
        if self._file.size() is not None:
            unmocked.write(self._file.fd, json.dumps(entry).encode() + b"\n")

    def unread(self) -> Iterator[list[Any]]:
        size = self._file.size()
        if size is None:
            raise OSError("a test closed the journal")
        if size > self._read_to:
            data = unmocked.pread(self._file.fd, size - self._read_to, self._read_to)
            for line in data[: data.rfind(b"\n") + 1].splitlines(keepends=True):
                self._read_to += len(line)
                yield json.loads(line)

    def close(self) -> None:
        self._file.close()


def _stamp(path: str) -> list[int] | None:
    """The inode, size and time of change of a regular file."""
    with contextlib.suppress(OSError, ValueError):
        status = unmocked.stat(path)
        if stat.S_ISREG(status.st_mode):
            return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


class Save(Tracked):
    """It is alive while it is unfinished, or while the file that it left broken is unchanged."""

    kind = "checkpoint"

    def __init__(
        self, tracker: Checkpoints, pid: int, path: str, inode: int, creation: Creation, writer: _WriterRef
    ) -> None:
        self._tracker = tracker
        self.pid = pid
        self.path = path
        self.inode = inode
        self.creation = creation
        self.writer = writer
        self.ended = False
        #: The stamp of the file that it left broken.
        self.broken_stamp: list[int] | None = None
        #: Saves to the same file that began before this one was known to have ended.
        self.rivals: list[Save] = []

    def alive(self) -> bool:
        self._tracker.catch_up()
        return not self.ended or (self.broken_stamp is not None and self.broken_stamp == _stamp(self.path))

    def describe(self) -> Description:
        if self.ended:
            summary = f"a save to {self.path} died part-way and left a broken file"
            return Description(self.path, "broken_save", summary=summary, warn_reason="the test may have meant it to")
        return Description(self.path, "unfinished_save", summary=f"a save to {self.path} is still unfinished")

    def may_end(self, threads_at_work: bool) -> bool:
        return not self.ended and (self.pid != unmocked.getpid() or threads_at_work)

    def handles(self) -> Iterable[Hashable]:
        writer = self.writer() if self.writer else None
        return [] if writer is None else [id(writer)]

    def claims(self, other: Tracked) -> bool:
        return not self.ended and getattr(other, "target", None) == self.path


class Checkpoints(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._journal = Journal()
        context.cleanups.callback(self._journal.close)
        self._numbers = itertools.count()
        self._open: dict[tuple[int, int], Save] = {}
        self._local: dict[int, tuple[Creation, _WriterRef]] = {}
        self._endings: dict[int, Callable[[bool], None]] = {}
        self._found: list[Tracked] = []
        self._overlapped: set[tuple[str, int]] = set()
        self._pid = unmocked.getpid()

        torch = sys.modules["torch"]
        # Every zip save goes through this class, however `torch.save` was imported.
        writer = torch._C.PyTorchFileWriter
        context.patches.wrap(writer, "__init__", self._wrap_init)
        context.patches.wrap(writer, "write_end_of_file", self._wrap_finish)
        context.patches.wrap(torch.serialization, "_legacy_save", self._wrap_legacy)

    def _wrap_init(self, init: Call) -> Call:
        def wrapper(writer: Any, destination: Any, *args: Any, **kwargs: Any) -> None:
            init(writer, destination, *args, **kwargs)
            with self.context.faults.contained("checkpoint"):
                key = id(writer)
                # Dropping a writer finishes its file.
                ref = weakref.ref(writer, lambda ref: self._end_writer(key, broken=False))
                if end := self._begin(destination, ref):
                    self._endings[key] = end

        return wrapper

    def _wrap_finish(self, finish: Call) -> Call:
        def wrapper(writer: Any) -> None:
            # torch.save finishes the zip even as an error leaves it, but without the data.
            traceback = sys.exc_info()[2]
            broken = True
            try:
                finish(writer)
                broken = traceback is not None and _is_torch_save(traceback.tb_frame)
            finally:
                self._end_writer(id(writer), broken)

        return wrapper

    def _end_writer(self, key: int, broken: bool) -> None:
        if end := self._endings.pop(key, None):
            end(broken)

    def _wrap_legacy(self, save: Call) -> Call:
        def wrapper(obj: object, file: Any, *args: Any, **kwargs: Any) -> None:
            end = None
            with self.context.faults.contained("checkpoint"):
                end = self._begin(file, None)
            try:
                save(obj, file, *args, **kwargs)
            finally:
                if end:
                    end(False)

        return wrapper

    def _path_of(self, name: object) -> str:
        if isinstance(name, int):
            return self.context.system.target(name)
        if not isinstance(name, (str, os.PathLike)):
            return ""
        return os.path.realpath(os.fsdecode(name)).replace(os.sep, "/")

    def _begin(self, destination: Any, writer: _WriterRef) -> Callable[[bool], None] | None:
        """Journal the start of a save, in this process or a fork of it, and return what ends it."""
        name = destination if isinstance(destination, str) else getattr(destination, "name", None)
        self.context.writes.begin(name, is_checkpoint=True)
        path = self._path_of(name)
        if not (stamp := _stamp(path)):
            return None
        pid, number, creation = unmocked.getpid(), next(self._numbers), self.context.creation()
        if pid == self._pid:
            self._local[number] = creation, writer
        self._journal.write(["begin", pid, number, path, stamp[0], creation.stack[:20]])

        def end(broken: bool, keep: object = writer) -> None:  # a weakref calls back only while it lives
            if unmocked.getpid() == pid:
                with self.context.faults.contained("checkpoint"):
                    self._journal.write(["end", pid, number, _stamp(path) if broken else None])

        return end

    def catch_up(self) -> None:
        """Bring each save up to date with the journal."""
        # Find the dead savers before reading the journal, so that all that they wrote is read below.
        dead = [key for key, save in self._open.items() if not is_running(self.context.system, save.pid)]
        for action, pid, number, *rest in self._journal.unread():
            if action == "begin":
                self._began(pid, number, *rest)
            elif save := self._open.pop((pid, number), None):
                save.ended, save.broken_stamp = True, rest[0]
                self._found += self._overlaps(save)
        for key in dead:
            if save := self._open.pop(key, None):
                # If another save followed, that one has mended the file.
                save.ended, save.broken_stamp = True, None if save.rivals else _stamp(save.path)
        for save in self._open.values():
            if save.rivals and is_running(self.context.system, save.pid):
                self._found += self._overlaps(save)

    def _began(self, pid: int, number: int, path: str, inode: int, stack: list[Any]) -> None:
        creation, writer = Creation(self.context.current, tuple(map(tuple, stack))), None
        if pid == self._pid:
            creation, writer = self._local.pop(number)
        save = Save(self, pid, path, inode, creation, writer)
        for earlier in self._open.values():
            if (earlier.path, earlier.inode) == (path, inode):
                earlier.rivals.append(save)
        self._open[pid, number] = save
        self._found.append(save)

    def _overlaps(self, save: Save) -> Iterator[Tracked]:
        """`save` is known to have been under way when its rivals began."""
        rivals, save.rivals = save.rivals, []
        key = save.path, id(self.context.current)
        if rivals and key not in self._overlapped:
            self._overlapped.add(key)
            first = self.context.sources.origin(save.creation.stack)
            where = f"{first.file}:{first.line}, " if first else ""
            details = (("first save", f"{where}pid {save.pid}"), ("second save", f"pid {rivals[0].pid}"))
            summary = f"two saves to {save.path} overlapped"
            description = Description(save.path, "overlapping_saves", summary=summary, details=details)
            yield Event("checkpoint", Creation(self.context.current, rivals[0].creation.stack), description)

    def poll(self) -> Iterable[Tracked]:
        self.catch_up()
        self._overlapped.clear()
        found, self._found = self._found, []
        return found


def _is_torch_save(frame: Any) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.serialization", "save")


def _explain_broken_file(failure: Failure) -> Iterator[str]:
    yield "The file's writer had not finished, was killed, or raced with another."
    for save in [item for item in failure.alive(Tracked) if item.kind == "checkpoint"][:MOST_CAUSES]:
        summary = save.describe().summary
        yield f"{summary[0].upper()}{summary[1:]}: {failure.owner_and_line(save)}."


KIND = Kind(
    "checkpoint",
    Checkpoints,
    module="torch",
    advice={
        "unfinished_save": "Wait for the save to end: join its thread or process, or call writer.write_end_of_file().",
        "broken_save": "Save under a temporary name, then os.replace() it into place.",
        "overlapping_saves": "Save from one rank or thread only, or each under its own name, then os.replace() it.",
    },
    explanations=(Explanation(r"failed finding central directory", _explain_broken_file),),
)
