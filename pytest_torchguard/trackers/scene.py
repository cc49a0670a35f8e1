"""What all trackers share: the system, the patches, and who is running right now."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection

from pytest_torchguard.system import open_backend
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.system.unmocked import file_identity, unmocked
from pytest_torchguard.trackers.births import NOBODY, Birth, Births


class Scene:
    def __init__(self, root: str, faults: Faults, off: Collection[str], reaper: int | None) -> None:
        self.faults = faults
        self.off = off
        #: The process that adopts our orphans, if there is one.
        self.reaper = reaper
        self.sources = SourceFiles(root)
        self.system = open_backend()
        self.patches = Patches(faults)
        self.imports = Imports(self.patches, faults)
        self.cleanups = contextlib.ExitStack()
        self.cleanups.callback(self.system.close)
        self.cleanups.callback(self.patches.undo)

        self.current = NOBODY
        self.runner = unmocked.get_ident()
        self.births = Births(self.sources)
        #: Whether an error that becomes a finding is kept from pytest's own reporting.
        self.intercept_errors = True
        #: To be told the name of a hook for ignored errors, once the runner has replaced it for a while.
        self.error_hook_replaced: Callable[[str], None] = lambda name: None

        # Trackers do not know each other. They meet here.
        #: Told of each process that starts.
        self.process_listeners: list[Callable[[int, Birth], None]] = []
        #: Each returns objects to hold on to during a garbage collection.
        self.shields: list[Callable[[], list[object]]] = []
        #: The live totals that the timeline shows.
        self.gauges: dict[str, Callable[[], int]] = {}
        #: Descriptors that native code opened for someone known, until the fd tracker takes them.
        self.native_descriptors: dict[int, Birth] = {}
        #: The birth of a native object that opens sockets whenever it likes.
        self.native_networker: Birth | None = None
        #: Whether native code has just started a singleton, whose pipes the fd tracker is about to see.
        self.singleton_started = False

    def birth(self, *, brief: bool = False) -> Birth:
        """Record that the calling code is creating something. A brief stack ends at the user's code."""
        return self.births.read(self.current if unmocked.get_ident() == self.runner else None, brief)

    def attributing_descriptors(self, birth: Callable[[int], Birth]) -> contextlib.ExitStack:
        """A context for a native call. `birth(fd)` tells whose each descriptor is that it opens."""
        context = contextlib.ExitStack()

        def open_now() -> set[int]:
            return {fd for fd in self.system.descriptors() if file_identity(fd)}

        def attribute(before: set[int]) -> None:
            for fd in open_now() - before:
                self.native_descriptors.setdefault(fd, birth(fd))

        if "fd" not in self.off and (before := self.patches.notify("fd", open_now)) is not None:
            context.callback(self.patches.notify, "fd", attribute, before)
        return context

    def foreign_threads(self) -> bool:
        """Whether a thread of another owner is running, which may be what made a thing of unknown birth."""
        births = (self.births.of_threads.get(thread) for thread in unmocked.threads())
        return any(birth and birth.tenure not in (self.current, NOBODY) for birth in births)
