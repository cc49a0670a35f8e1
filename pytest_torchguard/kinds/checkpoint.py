"""Checkpoints that are unfinished, cut short, or written by two savers at once.

Each save writes its beginning and end to a log that forked children inherit. No checkpoint is read.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import stat
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.kinds.fd.openings import Writes
from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.log import Log
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.source_files import RawFrame
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import MOST_CAUSES, Explanation, Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Tracked

__tracebackhide__ = True

_WriterRef = weakref.ref[Any] | None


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
        self._log = Log.unnamed()
        context.cleanups.callback(self._log.close)
        self._numbers = itertools.count()
        self._open: dict[tuple[int, int], Save] = {}
        self._local: dict[int, tuple[Creation, _WriterRef]] = {}
        self._endings: dict[int, Callable[[bool], None]] = {}
        self._writes = context.shared(Writes)
        self._overlapped: set[tuple[str, int]] = set()
        self._pid = unmocked.getpid()
        # Not `notify`, which does nothing in a fork.
        self._observe = functools.partial(context.patches.observe, "checkpoint")

        torch = sys.modules["torch"]
        # However `torch.save` was imported, it goes through this class or else `_legacy_save`, and calls
        # `write_end_of_file` as it leaves its `with` block (pytorch torch/serialization.py).
        writer = torch._C.PyTorchFileWriter
        context.patches.wrap(writer, "__init__", self._wrap_init)
        context.patches.wrap(writer, "write_end_of_file", self._wrap_finish)
        context.patches.wrap(torch.serialization, "_legacy_save", self._wrap_legacy)

    def _wrap_init(self, init: Call) -> Call:
        def wrapper(writer: Any, destination: Any, *args: Any, **kwargs: Any) -> None:
            init(writer, destination, *args, **kwargs)
            key = id(writer)
            ref = weakref.ref(writer, lambda ref: self._end_writer(key, broken=False))  # dropping it finishes its file
            if end := self._observe(self._begin, destination, ref):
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
            end = self._observe(self._begin, file, None)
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
        """Log the start of a save, in this process or a fork of it, and return what ends it."""
        name = destination if isinstance(destination, str) else getattr(destination, "name", None)
        self._writes.begin(name, is_checkpoint=True)
        path = self._path_of(name)
        if not (stamp := _stamp(path)):
            return None
        pid, number, creation = unmocked.getpid(), next(self._numbers), self.context.creation()
        if pid == self._pid:
            self._local[number] = creation, writer
        self._log.append(["begin", pid, number, path, stamp[0], creation.stack[:20]])

        def end(broken: bool, keep: object = writer) -> None:  # a weakref calls back only while it lives
            if unmocked.getpid() == pid:
                self._observe(self._log.append, ["end", pid, number, _stamp(path) if broken else None])

        return end

    def catch_up(self) -> None:
        """Bring each save up to date with the log."""
        # Find the dead savers before reading the log, so that all that they wrote is read below.
        dead = [key for key, save in self._open.items() if not is_running(self.context.system, save.pid)]
        for action, pid, number, *rest in self._log.unread():
            if action == "begin":
                self._began(pid, number, *rest)
            elif save := self._open.pop((pid, number), None):
                save.ended, save.broken_stamp = True, rest[0]
                self.context.added.extend(self._overlaps(save))
        for key in dead:
            if save := self._open.pop(key, None):
                # If another save followed, that one has mended the file.
                save.ended, save.broken_stamp = True, None if save.rivals else _stamp(save.path)
        for save in self._open.values():
            if save.rivals and is_running(self.context.system, save.pid):
                self.context.added.extend(self._overlaps(save))

    def _began(self, pid: int, number: int, path: str, inode: int, stack: tuple[RawFrame, ...]) -> None:
        creation, writer = Creation(self.context.current, stack), None
        if pid == self._pid:
            creation, writer = self._local.pop(number)
        save = Save(self, pid, path, inode, creation, writer)
        for earlier in self._open.values():
            if (earlier.path, earlier.inode) == (path, inode):
                earlier.rivals.append(save)
        self._open[pid, number] = save
        self.context.add(save)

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
        return ()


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
    in_children="tasks",
    follows_forks=True,
    advice={
        "unfinished_save": "Wait for the save to end: join its thread or process, or call writer.write_end_of_file().",
        "broken_save": "Save under a temporary name, then os.replace() it into place.",
        "overlapping_saves": "Save from one rank or thread only, or each under its own name, then os.replace() it.",
    },
    explanations=(Explanation(r"failed finding central directory", _explain_broken_file),),
)
