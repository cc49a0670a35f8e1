"""What every tracker is given: the OS, the patches, and the owner that is running right now."""

import collections
import contextlib
import gc
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from pytest_torchguard.system.backend import open_backend
from pytest_torchguard.system.exceptions import ErrorHooks
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.processes import ProcessEvents
from pytest_torchguard.system.source_files import SourceFiles, is_inside
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.ages import Ages
from pytest_torchguard.tracking.clock import Clock
from pytest_torchguard.tracking.stacks import Stacks
from pytest_torchguard.tracking.tracked import (
    UNOWNED,
    Composite,
    CompositeType,
    Creation,
    OwnerScope,
    Tracked,
    next_moment,
)

T = TypeVar("T")
#: The generations up to which a garbage collection can go.
YOUNG, FULL = 1, 2


class TrackingOptions(NamedTuple):
    #: The project's folder. Code below it is the user's.
    root: str
    kinds_off: Collection[str] = ()
    #: The pid of the process that adopts our orphans, if there is one.
    reaper: int | None = None
    #: Whether an ignored error that becomes a finding is kept from the test runner, which would show it again.
    hide_reported_errors: bool = True
    #: Whether leaks are undone after their verdict.
    cleanup: bool = False
    #: How many bytes of host memory, or of temporary files, an owner may leave.
    size_threshold: int = 64 << 20
    #: The folders whose files the test runner manages itself.
    runner_folders: Collection[str] = ()


def full_collections() -> int:
    return int(gc.get_stats()[FULL]["collections"])


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class TrackerContext:
    def __init__(self, options: TrackingOptions, faults: Faults) -> None:
        self.options = options
        self.faults = faults
        self.sources = SourceFiles(options.root)
        self.system = open_backend()
        self.patches = Patches(faults)
        self.imports = Imports(self.patches, faults)
        #: Whether a check is under way. Any garbage collection is then ours.
        self.checking = False
        self.error_hooks = ErrorHooks(self.patches, lambda: self.checking)
        self.processes = ProcessEvents(self.patches, self.imports)
        self.stacks = Stacks(self.sources)
        self.ages = Ages(self.patches, self.imports, self.sources, lambda: self.current)
        self.clock = Clock()
        #: Returns what the test runner has captured from descriptor 2 since the last call. None if it captures nothing.
        self.read_stderr: Callable[[], str] | None = None
        #: Each is called before the runner empties that capture.
        self.before_stderr_is_cleared: list[Callable[[], object]] = []
        #: The moment of the latest error whose traceback is known to keep the test's locals in a reference cycle.
        self.last_error = -1
        #: What a tracker can't check in this process, through no fault. Each is a clause for the summary.
        self.unchecked: set[str] = set()
        #: The new resources that are not in their scopes yet. Any thread may call `add`.
        self.added: collections.deque[Tracked] = collections.deque()
        self.add = self.added.append
        #: Each is called once, before the tests' own code runs again after a check.
        self.after_check: list[Callable[[], None]] = []
        #: Each is entered around a full collection of ours, which may free more than the leak that it is for.
        self.around_collections: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
        #: Run when tracking stops.
        self.cleanups = contextlib.ExitStack()
        self.cleanups.callback(self.system.close)
        self.cleanups.callback(self.patches.undo)

        #: The scope that is running, and the id of the thread that runs it. Only `switch_to` sets them.
        self.current = UNOWNED
        self.test_thread = unmocked.get_ident()
        #: Each is called with the scope that has begun to run.
        self.on_switch: list[Callable[[OwnerScope], None]] = []
        # We may live on until the interpreter's exit, and must not take the listeners' objects with us.
        self.cleanups.callback(self.on_switch.clear)
        self.cleanups.callback(self.around_collections.clear)
        #: Filled by the thread tracker.
        self.thread_creations: weakref.WeakKeyDictionary[threading.Thread, Creation] = weakref.WeakKeyDictionary()
        self._composites: dict[int, Composite] = {}
        self._shared: dict[object, Any] = {}

    def shared(self, make: "Callable[[TrackerContext], T]") -> T:
        """The one instance of a class through which several trackers tell each other something."""
        if make not in self._shared:
            self._shared[make] = make(self)
        instance: T = self._shared[make]
        return instance

    def switch_to(self, scope: OwnerScope) -> None:
        self.current, self.test_thread = scope, unmocked.get_ident()
        for listener in self.on_switch:
            listener(scope)

    def note_error(self, *args: object, **kwargs: object) -> None:
        self.last_error = next_moment()

    @contextlib.contextmanager
    def check_under_way(self) -> Iterator[None]:
        was_checking = self.checking
        try:
            self.checking = True
            # No automatic collection, so that we can tell what only our own frees.
            # By default the module is looked up in `sys.modules`, where a guarded child may not have it.
            with collector_paused(), warnings.catch_warnings(module=warnings):
                warnings.simplefilter("ignore", ResourceWarning)  # caused by us, as we let go of objects
                yield
        finally:
            self.checking = was_checking

    def creation(self) -> Creation:
        """Record that the calling code is creating something: for which owner, where, and as a part of what."""
        reading = self.stacks.read(sys._getframe(1))
        creation = Creation(self.current, reading.frames)
        for composite_type, distance in reading.composites:
            creation.composite = self._composite(composite_type, sys._getframe(1 + distance))
            if creation.composite:
                break
        if unmocked.get_ident() != self.test_thread:
            # A background thread works for whoever started it, unless it serves whoever asks.
            thread = creation.thread = self.creation_of_this_thread()
            creation.scope = self.current if reading.reaches_user and self._is_asked_for(creation) else thread.scope
            if not reading.reaches_user:
                # A timer that starts its successor must not make each stack longer than the last.
                repeats = thread.stack[: len(creation.stack)] == creation.stack
                creation.stack = thread.stack if repeats else creation.stack + thread.stack
                creation.composite = thread.composite or creation.composite
        if reading.exempt and creation.scope.owner.type != "collection":
            creation.scope = UNOWNED
        return creation

    def _is_asked_for(self, creation: Creation) -> bool:
        """Such a thread opens files for itself too. So only workers count, and what the running owner's code makes."""
        if not self.serves_anyone(creation.thread):
            return False
        has_workers = creation.composite and creation.composite.type.process_noun
        return bool(has_workers) or any(is_inside(frame, self.current.code) for frame in creation.stack)

    def serves_anyone(self, thread: Creation | None) -> bool:
        """Whether the thread, or its executor, is an import's or a singleton."""
        if thread is None or thread.scope.open:
            return False
        maker = self.ages.maker_of(thread.composite.ref()) if thread.composite else None
        return (maker or thread.scope).owner.type in ("collection", "session")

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
        return composites[key]

    def live_composites(self) -> list[Composite]:
        return list(self._composites.values())

    def collect(self, generation: int) -> None:
        """Collect garbage, without the stall that a loader in a reference cycle would cause."""
        kept = [each.attributes().get(name) for each in self.live_composites() for name in each.type.keep_during_gc]
        with self.clock.timing(), contextlib.ExitStack() as around:
            for each in self.around_collections if generation == FULL else ():
                around.enter_context(each())
            gc.collect(generation)
            kept.clear()

    def other_owners_have_threads(self) -> bool:
        """If so, a resource whose creation was not seen may be theirs."""
        creations = (self.thread_creations.get(thread) for thread in unmocked.threads())
        return any(creation and creation.scope not in (self.current, UNOWNED) for creation in creations)

    def ask(self, item: Tracked, default: T, question: Callable[..., T], *args: object) -> T:
        """Run any code of a resource's kind through this, so that a fault in it switches off only that kind."""
        return self.faults.attempt(item.kind, default, question, *args)

    def alive(self, items: Iterable[Tracked]) -> list[Tracked]:
        attempt = self.faults.attempt
        return [item for item in items if attempt(item.kind, False, item.alive)]
