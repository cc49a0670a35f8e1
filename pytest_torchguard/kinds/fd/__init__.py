"""File descriptors: files, sockets and pipes.

`Openings` records each descriptor that Python's own calls open. At each poll, `Descriptors` turns those that are still
open into tracked resources. It lists all descriptors only if their count shows that native code has opened more.
"""

from __future__ import annotations

import itertools
import logging
import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_torchguard.kinds.fd.descriptor import Descriptor, OpenDescriptor, is_named_file
from pytest_torchguard.kinds.fd.fixtures import FixtureObjects
from pytest_torchguard.kinds.fd.native import NativeCall, NativeCalls
from pytest_torchguard.kinds.fd.openings import Openings
from pytest_torchguard.kinds.fd.sockets import socket_address
from pytest_torchguard.system.unmocked import Identity, file_identity
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import MOST_CAUSES, Explanation, Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.release import within_time_limit
from pytest_torchguard.tracking.singletons import GPU_DEVICES, is_singleton, matches_any
from pytest_torchguard.tracking.tracked import CompositeType, Creation, OwnerScope, Tracked

_DATABASE_SUFFIX = r"-(wal|shm|journal)$"
#: How many descriptors every poll looks at. All of them would take too long.
_LATEST = 8
#: Fixed in the C runtime.
_WINDOWS_DESCRIPTOR_LIMIT = 8192


def _remove_handler(handler: logging.Handler) -> str:
    for logger in logging.root, *logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.removeHandler(handler)
    handler.close()
    return "removed the handler from its loggers, and closed it"


def _close_loop(loop: Any) -> str:
    loop.close()
    return "closed the event loop"


def _stop_server(server: Any) -> str:
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in traceback.walk_stack(innermost))
    # shutdown() would wait for ever for a server that is not serving.
    if any(frame.f_code.co_name == "serve_forever" and frame.f_locals.get("self") is server for frame in frames):
        within_time_limit(server.shutdown)
    within_time_limit(server.server_close)
    return "closed the server"


class Descriptors(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        #: What was open at the last poll.
        self.known = self._scan()
        self._first = {*self.known, 0, 1, 2}
        #: Closing one of these must not hide, in the count, that native code has opened another.
        self._latest: list[int] = []
        self._count = context.system.count_descriptors()
        self._openings = Openings(context, self.known)
        self._native = context.shared(NativeCalls)
        self._of_fixtures = FixtureObjects()
        self._target = context.system.target
        #: The descriptors of each SQLite database, the latest last.
        self._databases: dict[str, list[OpenDescriptor]] = {}
        context.ages.watch("fd", "logging", "Handler")  # it may open its file late, rotate it or connect again

    def _scan(self) -> dict[int, Identity]:
        return {fd: identity for fd in self.context.system.descriptors() if (identity := file_identity(fd))}

    def level(self) -> int:
        return self._count

    def poll(self) -> Iterable[Tracked]:
        count = self.context.system.count_descriptors()
        closed = [fd for fd in self._latest if fd in self.known and file_identity(fd) != self.known[fd]]
        is_as_before = count == self._count and not (closed or self._openings.recorded or self._native.opened)
        return () if is_as_before else self._new(count, closed)

    def note_fixture(self, fixture: OwnerScope) -> None:
        self._of_fixtures.note(fixture)

    def likely_fixtures(self, left: list[Tracked], fixtures: list[OwnerScope]) -> dict[Tracked, OwnerScope]:
        return self._of_fixtures.owners([item for item in left if isinstance(item, Descriptor)], fixtures)

    def _new(self, count: int, closed: list[int]) -> Iterator[Tracked]:
        native, self._native.opened = self._native.opened, {}
        known_before = len(self.known)
        for fd in closed:
            del self.known[fd]
        yield from self._recorded(native)
        unexplained = count - self._count - (len(self.known) - known_before)
        self._count = count
        if unexplained:
            yield from self._unrecorded(unexplained)
        self._latest = [fd for fd in itertools.islice(reversed(self.known), _LATEST) if fd not in self._first]

    def _recorded(self, native: dict[int, tuple[Creation, NativeCall]]) -> Iterator[OpenDescriptor]:
        """The descriptors whose opening was seen, and which are still open."""
        recorded = self._openings.recorded
        for fd in [*recorded, *(native.keys() - recorded.keys())]:
            creation, recorded_identity, file_object = recorded.pop(fd, (None, None, None))
            identity = file_identity(fd)
            if identity is None:
                self.known.pop(fd, None)
            elif creation and _is_as_recorded(identity, recorded_identity, file_object):
                self.known[fd] = identity
                yield OpenDescriptor(self.known, fd, self._target(fd), creation, file_object=file_object)
            elif fd in native:
                self.known[fd] = identity
                if self._is_singleton(fd):  # as when NCCL is the first to use the GPU
                    continue
                creation, call = native[fd]
                descriptor = OpenDescriptor(self.known, fd, self._target(fd), creation, call=call)
                if call.is_database:
                    others = self._connections_to(descriptor.native_path)
                    self._databases[descriptor.native_path] = [*others, descriptor]
                    if others:
                        descriptor.unheld_reason = "SQLite keeps it until the file's other connections are closed"
                yield descriptor

    def _is_singleton(self, fd: int) -> bool:
        target = self._target(fd)
        return is_singleton(socket_address(fd) if target.startswith("socket:") else target)

    def _connections_to(self, database: str) -> list[OpenDescriptor]:
        return [descriptor for descriptor in self._databases.get(database, ()) if descriptor.alive()]

    def _unrecorded(self, unexplained: int) -> Iterator[OpenDescriptor]:
        """Find what native code has opened. `unexplained` is by how much the count differs from our records."""
        context, known = self.context, self.known
        listed = self._scan()
        # What a background thread has recorded since the count was taken is left to the next poll.
        new = [fd for fd in listed if fd > 2 and listed[fd] != known.get(fd) and fd not in self._openings.recorded]
        new = [fd for fd in new if fd != context.system.spare.kept.fd]  # it is opened again after each loan
        for fd in [fd for fd in known if fd not in listed and file_identity(fd) != known[fd]]:
            del known[fd]
        known.update((fd, listed[fd]) for fd in new)
        # If the count has not risen, these were opened in an earlier test, where a close kept the count level.
        if unexplained <= 0:
            return
        targets = {fd: self._target(fd) for fd in new}
        # A singleton, such as the CUDA driver, opens pipes and sockets as it starts.
        driver_started = any(matches_any(target, GPU_DEVICES) for target in targets.values())
        singleton_started, self._native.singleton_started = self._native.singleton_started or driver_started, False
        for fd, target in targets.items():
            is_file = is_named_file(target)
            is_shared_tensor = target.startswith("/dev/shm/torch_")  # the shm tracker reports those
            if self._is_singleton(fd) or is_shared_tensor or (singleton_started and not is_file):
                continue
            if connections := self._connections_to(re.sub(_DATABASE_SUFFIX, "", target)):
                # SQLite opens these on the first query. They go with the connection, whoever made the query.
                yield OpenDescriptor(known, fd, target, connections[-1].creation, call=connections[-1].call)
                continue
            creation = (None if is_file else self._native.socket_owner) or Creation(context.current)
            unsure = len(new) > unexplained or context.other_owners_have_threads()
            warn_reason = "native code opened it, and it may belong to another test" if unsure else ""
            yield OpenDescriptor(known, fd, target, creation, call=NativeCall(), warn_reason=warn_reason)


class DescriptorsAndHandles(Descriptors):
    """For Windows, where a socket has no descriptor."""

    def __init__(self, context: TrackerContext) -> None:
        from pytest_torchguard.kinds.fd.windows import Handles  # it can't be imported elsewhere

        super().__init__(context)
        self._handles = Handles(context)

    def level(self) -> int:
        return super().level() + self._handles.level()

    def poll(self) -> Iterable[Tracked]:
        return [*super().poll(), *self._handles.poll()]


def _is_as_recorded(identity: Identity, recorded: Identity | None, file_object: weakref.ref[Any] | None) -> bool:
    """Whether a number still stands for what was opened. To be quick, `open` records only its file object."""
    if recorded is not None:
        return identity == recorded
    stream = file_object() if file_object is not None else None
    try:
        return stream is not None and not stream.closed
    except ValueError:  # it was detached from its buffer
        return False


def _explain_no_descriptors(failure: Failure) -> Iterator[str]:
    limit = _WINDOWS_DESCRIPTOR_LIMIT if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    yield f"The process ran out of descriptors: the limit is {limit}. A kept shared tensor takes one too."
    yield from failure.biggest_owners(("fd", "shm"), "descriptor")


def _explain_port_in_use(failure: Failure) -> Iterator[str]:
    yield "Something still listens on this port."
    numbers = set(re.findall(r"\d+", failure.text))
    sockets = [(item, address) for item in failure.alive(Descriptor) if ":" in (address := item.address())]
    named = [(item, address) for item, address in sockets if address.rpartition(":")[2] in numbers]
    lines = (f"{address} is held by {failure.owner_and_line(item)}." for item, address in named or sockets)
    yield from list(dict.fromkeys(lines))[:MOST_CAUSES]


KIND = Kind(
    "fd",
    DescriptorsAndHandles if sys.platform == "win32" else Descriptors,
    uses=("thread", "distributed"),
    action="opened",
    timeline_title="Descriptors",
    advice={
        "file": "Use `with open(...) as file:`, or call file.close().",
        "raw_descriptor": "Call os.close(fd). tempfile.mkstemp() returns such a descriptor too.",
        "socket": "Use `with socket(...) as sock:`, or call sock.close().",
        "pipe": "Close both ends: connection.close(), or os.close(fd).",
        "descriptor": "Call close() on the object that opened it, or drop that object.",
    },
    composites=(
        CompositeType(
            "log_handler",
            "logging handler",
            "Call logger.removeHandler(handler) and handler.close().",
            ("logging:_open", "logging.handlers:createSocket"),
            release=_remove_handler,
        ),
        CompositeType(
            "event_loop",
            "event loop",
            "Call loop.close(), or use asyncio.run().",
            ("asyncio.selector_events:__init__", "asyncio.proactor_events:__init__"),
            release=_close_loop,
        ),
        CompositeType(
            "server",
            "socket server",
            "Call server.shutdown() if it is serving, and server.server_close().",
            is_method=lambda code: code.co_name == "__init__" and "server_bind" in code.co_names,
            release=_stop_server,
        ),
    ),
    explanations=(
        Explanation(r"Too many open files|received 0 items of ancdata", _explain_no_descriptors),
        Explanation(r"(?i)address already in use|WinError 10048", _explain_port_in_use),
    ),
)
