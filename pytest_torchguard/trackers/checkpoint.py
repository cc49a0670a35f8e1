"""Checkpoints that are unfinished, cut short, or written by two savers at once.

Each save writes its beginning and end to a journal that forked children inherit. No checkpoint is read.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Event, Facts, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.journal import Journal
from pytest_torchguard.trackers.scene import Scene

__tracebackhide__ = True


def _stamp(path: str) -> list[int] | None:
    """The inode, size and time of change of a regular file."""
    with contextlib.suppress(OSError, ValueError):
        status = unmocked.stat(path)
        if stat.S_ISREG(status.st_mode):
            return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


class Save(Suspect):
    """It stays a suspect while it is unfinished, or while the file is as its death left it."""

    kind = "checkpoint"

    def __init__(self, tracker: Checkpoints, pid: int, path: str, inode: int, birth: Birth) -> None:
        self._tracker = tracker
        self.pid = pid
        self.path = path
        self.inode = inode
        self.birth = birth
        self.writer: weakref.ref[Any] | None = None
        self.ended = False
        #: The stamp of the file that it left broken.
        self.wreck: list[int] | None = None
        #: Saves to the same file that began before this one was known to have ended.
        self.rivals: list[Save] = []

    def alive(self) -> bool:
        self._tracker.catch_up()
        return not self.ended or (self.wreck is not None and self.wreck == _stamp(self.path))

    def describe(self) -> Facts:
        if self.ended:
            summary = f"a save to {self.path} died part-way and left a broken file"
            return Facts(self.path, "broken_save", summary=summary, doubt="the test may have meant it to")
        return Facts(self.path, "unfinished_save", summary=f"a save to {self.path} is still unfinished")

    def may_end(self, threads_at_work: bool) -> bool:
        return not self.ended and (self.pid != unmocked.getpid() or threads_at_work)

    def handles(self) -> Iterable[Hashable]:
        writer = self.writer() if self.writer else None
        return [] if writer is None else [id(writer)]

    def claims(self, other: Suspect) -> bool:
        return not self.ended and getattr(other, "target", None) == self.path


class Checkpoints:
    kinds: tuple[str, ...] = ("checkpoint",)

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self._journal = Journal()
        scene.cleanups.callback(self._journal.close)
        self._numbers = itertools.count()
        self._open: dict[tuple[int, int], Save] = {}
        self._local: dict[int, tuple[Birth, weakref.ref[Any] | None]] = {}
        self._endings: dict[int, Callable[[bool], None]] = {}
        self._found: list[Suspect] = []
        self._overlapped: set[tuple[str, int]] = set()
        self._pid = unmocked.getpid()
        scene.imports.when_loaded("checkpoint", "torch", self._patch)

    def _patch(self, torch: Any) -> None:
        scene = self.scene
        # Every zip save goes through this class, however `torch.save` was imported.
        writer = torch._C.PyTorchFileWriter
        scene.patches.wrap(writer, "__init__", self._wrap_init)
        scene.patches.wrap(writer, "write_end_of_file", self._wrap_finish)
        scene.patches.wrap(torch.serialization, "_legacy_save", self._wrap_legacy)

    def _wrap_init(self, init: Call) -> Call:
        def wrapper(writer: Any, destination: Any, *args: Any, **kwargs: Any) -> None:
            init(writer, destination, *args, **kwargs)
            with self.scene.faults.contained("checkpoint"):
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
            with self.scene.faults.contained("checkpoint"):
                end = self._begin(file, None)
            try:
                save(obj, file, *args, **kwargs)
            finally:
                if end:
                    end(False)

        return wrapper

    def _path_of(self, destination: Any) -> str:
        name = destination if isinstance(destination, str) else getattr(destination, "name", None)
        if isinstance(name, int):
            return self.scene.system.target(name)
        if not isinstance(name, (str, os.PathLike)):
            return ""
        return os.path.realpath(os.fsdecode(name))

    def _begin(self, destination: Any, writer: weakref.ref[Any] | None) -> Callable[[bool], None] | None:
        """Journal the start of a save, in this process or a fork of it, and return what ends it."""
        path = self._path_of(destination)
        if not (stamp := _stamp(path)):
            return None
        pid, number, birth = unmocked.getpid(), next(self._numbers), self.scene.birth()
        if pid == self._pid:
            self._local[number] = birth, writer
        self._write(["begin", pid, number, path, stamp[0], birth.stack[:20]])

        def end(broken: bool, keep: object = writer) -> None:  # a weakref calls back only while it lives
            if unmocked.getpid() == pid:
                self._write(["end", pid, number, _stamp(path) if broken else None])

        return end

    def _write(self, entry: list[Any]) -> None:
        with self.scene.faults.contained("checkpoint"):
            self._journal.write(entry)

    def catch_up(self) -> None:
        """Bring each save up to date with the journal."""
        # Looked at first: a saver that is dead now has journalled all that it ever will.
        dead = [key for key, save in self._open.items() if not self._running(save.pid)]
        for action, pid, number, *rest in self._journal.unread():
            if action == "begin":
                self._began(pid, number, *rest)
            elif save := self._open.pop((pid, number), None):
                save.ended, save.wreck = True, rest[0]
                self._found += self._overlaps(save)
        for key in dead:
            if save := self._open.pop(key, None):
                # If another save followed, that one has mended the file.
                save.ended, save.wreck = True, None if save.rivals else _stamp(save.path)
        for save in self._open.values():
            if save.rivals and self._running(save.pid):
                self._found += self._overlaps(save)

    def _running(self, pid: int) -> bool:
        info = self.scene.system.process(pid)
        return info is not None and not info.zombie

    def _began(self, pid: int, number: int, path: str, inode: int, stack: list[Any]) -> None:
        birth, writer = Birth(self.scene.current, tuple(map(tuple, stack))), None
        if pid == self._pid:
            birth, writer = self._local.pop(number)
        save = Save(self, pid, path, inode, birth)
        save.writer = writer
        for earlier in self._open.values():
            if (earlier.path, earlier.inode) == (path, inode):
                earlier.rivals.append(save)
        self._open[pid, number] = save
        self._found.append(save)

    def _overlaps(self, save: Save) -> Iterator[Suspect]:
        """`save` is known to have been under way when its rivals began."""
        rivals, save.rivals = save.rivals, []
        key = save.path, id(self.scene.current)
        if rivals and key not in self._overlapped:
            self._overlapped.add(key)
            first = self.scene.sources.origin(save.birth.stack)
            where = f"{first.file}:{first.line}, " if first else ""
            details = (("first save", f"{where}pid {save.pid}"), ("second save", f"pid {rivals[0].pid}"))
            summary = f"two saves to {save.path} overlapped"
            facts = Facts(save.path, "overlapping_saves", summary=summary, details=details)
            yield Event("checkpoint", Birth(self.scene.current, rivals[0].birth.stack), facts)

    def poll(self) -> Iterable[Suspect]:
        self.catch_up()
        self._overlapped.clear()
        found, self._found = self._found, []
        return found


def _is_torch_save(frame: Any) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.serialization", "save")
