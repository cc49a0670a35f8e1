"""What every tracker is given: the OS, the patches, and the owner that is running right now."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from types import FrameType
from typing import NamedTuple

from pytest_torchguard.system import open_backend
from pytest_torchguard.system.exceptions import ErrorHooks
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.native import NativeDescriptors
from pytest_torchguard.tracking.stacks import Stacks
from pytest_torchguard.tracking.tracked import (
    UNOWNED,
    Composite,
    CompositeType,
    Creation,
    Description,
    OwnerScope,
    Tracked,
)
from pytest_torchguard.tracking.writes import Writes


class TrackingOptions(NamedTuple):
    #: The project's folder. Code below it is the user's.
    root: str
    kinds_off: Collection[str] = ()
    #: The pid of the process that adopts our orphans, if there is one.
    reaper: int | None = None
    #: Whether an ignored error that becomes a finding is kept from the test runner, which would show it again.
    hide_reported_errors: bool = True
    #: Whether `Monitor.clean_up` undoes the leaks that checks have found.
    cleanup: bool = False
    #: How many bytes of host memory, or of temporary files, an owner may leave.
    size_threshold: int = 64 << 20
    #: The folders whose files the test runner manages itself.
    runner_folders: Collection[str] = ()


class TrackerContext:
    def __init__(self, options: TrackingOptions, faults: Faults, composite_types: Iterable[CompositeType]) -> None:
        self.options = options
        self.faults = faults
        self.sources = SourceFiles(options.root)
        self.system = open_backend()
        self.patches = Patches(faults)
        self.imports = Imports(self.patches, faults)
        #: Whether a check is under way. Any garbage collection is then ours.
        self.checking = False
        self.error_hooks = ErrorHooks(self.patches, lambda: self.checking)
        self.native = NativeDescriptors(self.patches)
        #: What a tracker can't check in this process, through no fault. Each is a clause for the summary.
        self.unchecked: set[str] = set()
        self.writes = Writes(self.patches)
        #: Run when the monitor is closed.
        self.cleanups = contextlib.ExitStack()
        self.cleanups.callback(self.system.close)
        self.cleanups.callback(self.patches.undo)

        #: The scope that is running, and the id of the thread that runs it. Only `switch_to` sets them.
        self.current = UNOWNED
        self.test_thread = unmocked.get_ident()
        #: Each is called with the scope that has begun to run.
        self.on_switch: list[Callable[[OwnerScope], None]] = []
        #: Filled by the thread tracker.
        self.thread_creations: weakref.WeakKeyDictionary[threading.Thread, Creation] = weakref.WeakKeyDictionary()
        #: The handles of the native objects that are known to be older than the running owner's resources.
        self.old_native_objects: set[Hashable] = set()
        self._stacks = Stacks(self.sources, composite_types)
        self._composites: dict[int, Composite] = {}

    def switch_to(self, scope: OwnerScope) -> None:
        self.current, self.test_thread = scope, unmocked.get_ident()
        for listener in self.on_switch:
            listener(scope)

    def creation(self) -> Creation:
        """Record that the calling code is creating something: for which owner, where, and as a part of what."""
        reading = self._stacks.read(sys._getframe(1))
        creation = Creation(self.current, reading.frames)
        for composite_type, distance in reading.composites:
            creation.composite = self._composite(composite_type, sys._getframe(1 + distance))
            if creation.composite:
                break
        if unmocked.get_ident() != self.test_thread:
            # A background thread works for whoever started it.
            thread = creation.thread = self.creation_of_this_thread()
            creation.scope = thread.scope
            if not reading.reaches_user:
                creation.stack += thread.stack
                creation.composite = thread.composite or creation.composite
        if reading.exempt and creation.scope.owner.type != "collection":
            creation.scope, creation.first_owner = UNOWNED, creation.scope.owner
        return creation

    def creation_of_this_thread(self) -> Creation:
        # threading.current_thread() would register a dummy Thread if native code started this one.
        thread = threading._active.get(unmocked.get_ident())  # type: ignore[attr-defined]
        return (self.thread_creations.get(thread) if thread is not None else None) or Creation(UNOWNED)

    def _composite(self, composite_type: CompositeType, frame: FrameType) -> Composite | None:
        instance = frame.f_locals.get("self")
        if composite_type.delegate:
            instance = getattr(instance, composite_type.delegate, None)
        key, composites = id(instance), self._composites
        if key not in composites:
            try:
                ref = weakref.ref(instance, lambda ref: composites.pop(key, None))
            except TypeError:
                return None
            composites[key] = Composite(composite_type, frame.f_code.co_filename, ref)
            if frame.f_code.co_name == "__init__":
                composites[key].made_by = self.current.owner
        return composites[key]

    def live_composites(self) -> list[Composite]:
        return list(self._composites.values())

    def other_owners_have_threads(self) -> bool:
        """If so, a resource whose creation was not seen may be theirs."""
        creations = (self.thread_creations.get(thread) for thread in unmocked.threads())
        return any(creation and creation.scope not in (self.current, UNOWNED) for creation in creations)

    # Ask a tracked resource through these, so that a fault in it switches off only its own kind.

    def is_alive(self, item: Tracked) -> bool:
        try:
            return item.kind not in self.faults and item.alive()
        except Exception as error:
            self.faults.record(item.kind, error)
            return False

    def alive(self, items: Iterable[Tracked]) -> list[Tracked]:
        return [item for item in items if self.is_alive(item)]

    def describe(self, item: Tracked) -> Description | None:
        with self.faults.contained(item.kind):
            return item.describe()
        return None
