"""One descriptor that is still open."""

from __future__ import annotations

import glob
import re
import sys
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pytest_torchguard.heap.handles import objects_that_store, objects_with
from pytest_torchguard.kinds.fd.sockets import socket_address
from pytest_torchguard.system.backend import is_path, is_segment
from pytest_torchguard.system.unmocked import Identity, file_identity
from pytest_torchguard.tracking.globs import path_glob
from pytest_torchguard.tracking.release import NotReleased, within_time_limit
from pytest_torchguard.tracking.tracked import Creation, Description, PartType, Tracked

if TYPE_CHECKING:
    from pytest_torchguard.kinds.fd.native import NativeCall

# Paths that are no files: a memfd, a device node, and a temporary file in /dev/shm that never had a name.
_NO_FILE = r"/memfd:|/dev/(?!shm/[^#])"
#: The modules of the standard library that open a file for an object of their own.
_WRAPPING_MODULES = ("bz2", "gzip", "lzma", "tarfile", "wave", "zipfile")


def is_named_file(target: str) -> bool:
    return is_path(target) and not re.match(_NO_FILE, target)


class Descriptor(Tracked):
    """A descriptor, or a handle on Windows."""

    kind = "fd"
    part_type = PartType.DESCRIPTOR
    #: Set if native code opened it.
    call: NativeCall | None = None
    #: Its path, if native code opened it and it is a file.
    native_path = ""

    def counted_as(self) -> Hashable:
        return self.call if self.call and self.call.is_database else super().counted_as()  # with its -wal and -shm

    def address(self) -> str:
        """Empty unless it is a socket that is bound or connected."""
        return ""


class OpenDescriptor(Descriptor):
    def __init__(
        self,
        known: Mapping[int, Identity],
        fd: int,
        target: str,
        creation: Creation,
        *,
        file_object: weakref.ref[Any] | None = None,
        call: NativeCall | None = None,
        warn_reason: str = "",
    ) -> None:
        """`known` is what the tracker knows to be open. `file_object` is its file or socket object."""
        self._known = known
        self._fd = fd
        self._identity = known[fd]
        self._file_object = file_object
        self.call = call
        self.native = call is not None
        self._warn_reason = warn_reason
        self.creation = creation
        self.target = target
        self.kind = "shm" if is_segment(self.target) else "fd"
        if call and is_named_file(self.target):
            self.native_path = self.target
        self.unheld_reason = (
            "native code opened it, and no Python object holds it" if call and not self.native_path else ""
        )

    def alive(self) -> bool:
        # `is`, because the tuple is replaced whenever the number is opened again, even for the same file.
        return self._known.get(self._fd) is self._identity and file_identity(self._fd) == self._identity

    def address(self) -> str:
        return socket_address(self._fd) if self.target.startswith("socket:") else ""

    def describe(self) -> Description:
        name, noun, label = self.target, "descriptor", ""
        name_glob = glob.escape(name)
        if name.startswith("socket:"):
            label = self.address()
            name, noun = label or "socket", "socket"
            name_glob = re.sub(r":\d+$", ":*", name) if ":" in name else path_glob(name)
        elif name.startswith("pipe:"):
            name = noun = name_glob = "pipe"
        elif not name.startswith("anon_inode:"):
            noun, label, name_glob = "file", name, path_glob(name)
        if any(function == "Pipe" for _, _, function in self.creation.stack):
            noun = "pipe"  # a duplex multiprocessing.Pipe is a pair of sockets
        subject = "shared_file" if self.kind == "shm" else "descriptor" if self.native else noun
        if subject == "file" and self._file_object is None:
            subject = "raw_descriptor"
        label, prefix = (label, "") if label else (str(self._fd), "fd")
        description = Description(name, subject, noun, "still open", label, prefix, name_glob=name_glob)
        return description._replace(warn_reason=self._warn_reason, unheld_reason=self.unheld_reason)

    def may_end(self, threads_at_work: bool) -> bool:
        native_thread_may_close = self.native and not self.native_path
        return native_thread_may_close or threads_at_work

    def handles(self) -> Iterable[Hashable]:
        yield "descriptor", self._fd
        if self._file_object is not None and (file_object := self._file_object()) is not None:
            yield id(file_object)
        elif self.call and self.call.holder:
            yield self.call.holder
        elif not self.call:
            yield "number", self._fd

    def release(self) -> str:
        """Never by its number: whoever knows the number may close it again, when it stands for something else."""
        if self.call and self.call.is_database and self.call.holder:
            for connection in objects_with(self.call.holder):
                connection.close()  # SQLite allows this only in the thread that has connected
                return "closed the connection"
        file_object = self._file_object() if self._file_object else None
        owner = next(objects_with(("descriptor", self._fd)), None) if file_object is None else file_object
        if owner is None:
            raise NotReleased("no Python object owns the descriptor, and its number may be closed again")
        if any(owner is stream for stream in (sys.stdin, sys.stdout, sys.stderr)):
            raise NotReleased("it is in use as a standard stream")
        within_time_limit(_outermost_owner(owner).close)  # it may have to flush into a pipe that nobody reads
        return "closed it"


def _outermost_owner(stream: object) -> Any:
    """For example the ZipFile around a file. It has to write its end, and would raise later if the file were closed."""
    for owner in objects_that_store(stream):
        if type(owner).__module__ in _WRAPPING_MODULES and hasattr(type(owner), "close"):
            return _outermost_owner(owner)
    return stream
