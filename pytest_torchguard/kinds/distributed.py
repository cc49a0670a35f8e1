"""Process groups and RPC agents, each with its sockets."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_torchguard.heap.handles import native_handle
from pytest_torchguard.kinds.fd.descriptor import Descriptor
from pytest_torchguard.kinds.fd.native import NativeCalls
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.source_files import RawFrame
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Explanation, Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.release import within_time_limit
from pytest_torchguard.tracking.tracked import UNOWNED, Creation, Description, Event, Tracked

__tracebackhide__ = True

_C10D = "torch.distributed.distributed_c10d"
_RPC = "torch.distributed.rpc"
#: Put on top of a stack to mark what a TCPStore has opened, since its native code has no frame.
_STORE = ("<torch.distributed.TCPStore>", 0, "__init__")
#: If a group opens more descriptors than this at once, the others are found by the next poll.
_MOST_DESCRIPTORS = 64


def _default_group() -> Any:
    return sys.modules[_C10D].GroupMember.WORLD


class LiveGroup(Tracked):
    """The default group. Subgroups go with it, so they are its owner's."""

    kind = "distributed"

    def __init__(self, tracker: ProcessGroups, creation: Creation) -> None:
        self._tracker = tracker
        self._backend = str(sys.modules[_C10D].get_backend())
        #: The callers that seem to say `if not dist.is_initialized():`, and never destroy a group.
        self._asking = {
            (code.co_filename, code.co_name)
            for code in (frame.f_code for frame, _ in traceback.walk_stack(None))
            if "is_initialized" in code.co_names and "destroy_process_group" not in code.co_names
        }
        self.creation = creation

    def alive(self) -> bool:
        return self._tracker.group is self and _default_group() is not None

    def describe(self) -> Description:
        return Description(
            self._backend, "process_group", "process group", "not destroyed", self._backend, name_glob=self._backend
        )

    def made_once_by(self, frame: RawFrame) -> str:
        return "torch.distributed.group.WORLD" if (frame[0], frame[2]) in self._asking else ""

    def handles(self) -> Iterable[int]:
        return [id(_default_group())]

    def claims(self, other: Tracked) -> bool:
        return other.creation is self.creation or other.creation.stack[:1] == (_STORE,)

    def after_exit(self) -> Tracked:
        reason = "it goes with its process, but can abort or hang that process's exit"
        return Event(self.kind, self.creation, self.describe()._replace(warn_reason=reason))

    def release(self) -> str:
        within_time_limit(sys.modules[_C10D].destroy_process_group)  # it can deadlock if a rank has failed
        return "destroyed the process group"


class LiveAgent(Tracked):
    kind = "distributed"

    def __init__(self, tracker: ProcessGroups, name: str, creation: Creation) -> None:
        self._tracker = tracker
        self._name = name
        self.creation = creation

    def alive(self) -> bool:
        return self._tracker.agent is self and bool(sys.modules[_RPC]._is_current_rpc_agent_set())

    def describe(self) -> Description:
        return Description("rpc", "rpc_agent", "RPC agent", "not shut down", repr(self._name), name_glob="rpc")

    def claims(self, other: Tracked) -> bool:
        # Its own threads open its connections, so those can't be told from other native ones.
        is_connection = isinstance(other, Descriptor) and other.native and not other.native_path
        return is_connection or other.creation.stack[:1] == (_STORE,)

    def after_exit(self) -> None:
        return None

    def release(self) -> str:
        within_time_limit(lambda: sys.modules[_RPC].shutdown(graceful=False))
        return "shut the RPC agent down"


class ProcessGroups(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._native = context.shared(NativeCalls)
        self._creation: Creation | None = None
        self.group: LiveGroup | None = None
        self.agent: LiveAgent | None = None
        context.imports.when_loaded("distributed", _C10D, self._patch)
        context.imports.when_loaded("distributed", _RPC, self._patch_rpc)

    def _patch_rpc(self, rpc: Any) -> None:
        def started(result: None, backend: object = None, store: object = None, name: str = "", *args: object) -> None:
            self.agent = LiveAgent(self, name, self.context.creation())
            self.context.add(self.agent)

        # `init_rpc` ends in this call, by its global name (pytorch torch/distributed/rpc/__init__.py).
        self.context.patches.after("distributed", rpc, "_init_rpc_backend", started)

    def _patch(self, c10d: Any) -> None:
        context = self.context
        if _default_group() is not None:
            self._creation = Creation(UNOWNED)
            self._native.socket_owner = self._creation
        # Making and destroying a group calls these by their global names, however it was imported
        # (pytorch torch/distributed/distributed_c10d.py).
        context.patches.wrap(c10d, "_new_process_group_helper", self._wrap_new_group)
        context.patches.after("distributed", c10d, "_update_default_pg", self._default_changed)
        # It opens its sockets as it is made (pytorch torch/csrc/distributed/c10d/TCPStore.cpp).
        context.patches.wrap(sys.modules["torch.distributed"].TCPStore, "__init__", self._wrap_store)

    def _wrap_new_group(self, new_group: Call) -> Call:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.context.patches.notify("distributed", self._starting)
            with self._native.attributing(lambda fd: self._creation or Creation(UNOWNED), _MOST_DESCRIPTORS):
                return new_group(*args, **kwargs)

        return wrapper

    def _starting(self) -> None:
        if _default_group() is None:
            self._creation = self.context.creation()

    def _wrap_store(self, init: Call) -> Call:
        context = self.context

        def whose(fd: int) -> Creation:
            # The first store starts libuv, which keeps two pipes for the life of the process.
            if context.system.target(fd).startswith("pipe:"):
                return Creation(UNOWNED)
            creation = context.creation()
            creation.stack = (_STORE, *creation.stack)
            return creation

        def wrapper(store: object, /, *args: Any, **kwargs: Any) -> Any:
            with self._native.attributing(whose, _MOST_DESCRIPTORS) as call:
                call.holder = native_handle(store)
                return init(store, *args, **kwargs)

        return wrapper

    def _default_changed(self, result: None, pg: object) -> None:
        self.group = None if pg is None else LiveGroup(self, self._creation or self.context.creation())
        self._native.socket_owner = self.group.creation if self.group else None
        if self.group:
            self.context.add(self.group)


def _explain_second_group(failure: Failure) -> Iterator[str]:
    yield "There can be one default process group at a time. Call destroy_process_group() when done."
    for group in failure.alive(LiveGroup):
        yield f"The present one was made by {failure.owner_and_line(group)}."


def _explain_second_agent(failure: Failure) -> Iterator[str]:
    yield "There can be one RPC agent at a time. Call rpc.shutdown() when done."
    for agent in failure.alive(LiveAgent):
        yield f"The present one was started by {failure.owner_and_line(agent)}."


KIND = Kind(
    "distributed",
    ProcessGroups,
    hides_repeats=True,  # `if not dist.is_initialized():`
    advice={
        "process_group": "Call torch.distributed.destroy_process_group(), in a `finally` or a fixture's teardown.",
        "rpc_agent": "Call torch.distributed.rpc.shutdown(), in a `finally` or a fixture's teardown.",
    },
    explanations=(
        Explanation(r"default process group twice", _explain_second_group),
        Explanation(r"RPC is already initialized|Container is already initialized", _explain_second_agent),
    ),
)
