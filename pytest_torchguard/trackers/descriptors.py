"""File descriptors: files, sockets and pipes."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from pytest_torchguard.system.sockets import socket_address
from pytest_torchguard.system.unmocked import Identity, file_identity
from pytest_torchguard.trackers.base import Facts, Rank, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.openings import Openings
from pytest_torchguard.trackers.scene import Scene
from pytest_torchguard.trackers.singletons import is_singleton

_UNNAMED = ("pipe:", "anon_inode:")


class OpenDescriptor(Suspect):
    rank = Rank.DESCRIPTOR

    def __init__(self, tracker: Descriptors, fd: int, birth: Birth, doubt: str = "") -> None:
        self._tracker = tracker
        self._fd = fd
        self._identity = tracker.known[fd]
        self._doubt = doubt
        self.birth = birth
        self.target = tracker.scene.system.target(fd)
        self.kind = "shm" if self.target.startswith("/dev/shm/") else "fd"
        self.native = False
        self.wrapper: weakref.ref[Any] | None = None

    def alive(self) -> bool:
        # The tuple is replaced whenever the number is opened again, even for the same file.
        return self._tracker.known.get(self._fd) is self._identity and file_identity(self._fd) == self._identity

    def describe(self) -> Facts:
        name, noun, label = self.target, "descriptor", f"fd {self._fd}"
        if name.startswith("socket:"):
            address = socket_address(self._fd)
            name, noun, label = address or "socket", "socket", address or label
        elif name.startswith("pipe:"):
            name = noun = "pipe"
        elif not name.startswith(_UNNAMED):
            noun, label = "file", name
        if any(function == "Pipe" for _, _, function in self.birth.stack):
            noun = "pipe"  # a duplex multiprocessing.Pipe is a pair of sockets
        subject = "shared_file" if self.kind == "shm" else "descriptor" if self.native else noun
        if subject == "file" and self.wrapper is None:
            subject = "raw_descriptor"
        return Facts(name, subject, noun, "still open", label, doubt=self._doubt)

    def may_end(self, threads_at_work: bool) -> bool:
        native_thread_may_close = self.native and not self.target.startswith("/")
        return native_thread_may_close or threads_at_work

    def handles(self) -> Iterable[Hashable]:
        yield "fd", self._fd
        if self.wrapper is not None and (wrapper := self.wrapper()) is not None:
            yield id(wrapper)
        elif self.native:
            yield "name", self.target  # a native object can't be seen into, but its path is often kept by it
        else:
            yield "number", self._fd


class Descriptors:
    """Counts descriptors, and lists them only when Python's own calls do not explain the count."""

    kinds: tuple[str, ...] = ("fd",)

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.known = self._scan()
        self._count = scene.system.count_descriptors()
        self._openings = Openings(scene, self.known)
        scene.gauges["fd"] = lambda: self._count

    def _scan(self) -> dict[int, Identity]:
        return {fd: identity for fd in self.scene.system.descriptors() if (identity := file_identity(fd))}

    def poll(self) -> Iterable[Suspect]:
        count, openings = self.scene.system.count_descriptors(), self._openings
        if count == self._count and not (openings.plain_files or openings.recorded or self.scene.native_descriptors):
            return ()
        before = len(self.known)
        suspects = list(self._recorded())
        unexplained = count - self._count - (len(self.known) - before)
        self._count = count
        if unexplained:
            suspects += self._unrecorded(unexplained)
        return suspects

    def _recorded(self) -> Iterator[OpenDescriptor]:
        files, opened, native = self._openings.plain_files, self._openings.recorded, self.scene.native_descriptors
        while files:
            fd, (stream, tenure, code, line) = files.popitem()
            if _is_open(stream) or fd not in opened:
                opened[fd] = Birth(tenure, ((code.co_filename, line, code.co_name),)), None, stream
        for fd in [*opened, *(native.keys() - opened.keys())]:
            birth, recorded, wrapper = opened.pop(fd, (None, None, None))
            native_birth, identity = native.pop(fd, None), file_identity(fd)
            if identity is None:
                self.known.pop(fd, None)
                continue
            if birth is not None and (identity == recorded or (recorded is None and _is_open(wrapper))):
                self.known[fd] = identity
                suspect = OpenDescriptor(self, fd, birth)
                suspect.wrapper = wrapper
                yield suspect
            elif native_birth is not None:
                self.known[fd] = identity
                suspect = OpenDescriptor(self, fd, native_birth)
                suspect.native = True
                yield suspect

    def _unrecorded(self, unexplained: int) -> Iterator[OpenDescriptor]:
        """Find what native code has opened."""
        scene, known = self.scene, self.known
        listed = self._scan()
        # What a background thread has opened since the count belongs to the next poll.
        new = [fd for fd in listed if fd > 2 and listed[fd] != known.get(fd) and fd not in self._openings.recorded]
        closed = [fd for fd in known if fd not in listed and file_identity(fd) != known[fd]]
        for fd in closed:
            del known[fd]
        known.update((fd, listed[fd]) for fd in new)
        # A native open that hid behind a close in an earlier poll shows up only now, beyond the count.
        if unexplained <= 0:
            return
        targets = {fd: scene.system.target(fd) for fd in new}
        # A singleton, such as the CUDA driver, opens pipes and sockets as it starts.
        singleton_started = scene.singleton_started or any(t.startswith("/dev/nvidia") for t in targets.values())
        scene.singleton_started = False
        for fd, target in targets.items():
            is_file = target.startswith("/")
            name = socket_address(fd) if target.startswith("socket:") else target
            # Shared tensors are the shm tracker's.
            if is_singleton(name) or target.startswith("/dev/shm/torch_") or (singleton_started and not is_file):
                continue
            birth = (None if is_file else scene.native_networker) or Birth(scene.current)
            doubt = ""
            if target.startswith(_UNNAMED):
                doubt = "native code opened it, and may mean to keep it"
            elif len(new) > unexplained or scene.foreign_threads():
                doubt = "native code opened it, and it may belong to another test"
            suspect = OpenDescriptor(self, fd, birth, doubt)
            suspect.native = True
            yield suspect


def _is_open(wrapper: weakref.ref[Any] | None) -> bool:
    stream = wrapper() if wrapper is not None else None
    try:
        return stream is not None and not stream.closed
    except ValueError:  # detached
        return False
