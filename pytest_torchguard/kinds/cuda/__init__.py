"""CUDA contexts, the current device and stream, graph captures and sticky errors.

A probe that starts the driver breaks fork and hides crashes at exit. So nothing here talks to CUDA
until the tests have, except one query in `cpu_only` tests that leaves a cold driver cold.
"""

import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_torchguard.kinds.cuda.memory import DeviceMemory
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Explanation, Failure
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.settings import Setting, poll_settings
from pytest_torchguard.tracking.tracked import Creation, Description, Event, Tracked

_SECONDS_FOR_KERNELS = 1.0


class Context(Event):
    """Recorded for every owner, to explain a failed fork. It is a finding only under `cpu_only`."""

    def alive(self) -> bool:
        return self.creation.scope.cpu_only


class OpenCapture(Tracked):
    kind = "cuda"

    def __init__(self, graph: object, creation: Creation) -> None:
        self.graph = weakref.ref(graph)
        self.ended = False
        self.creation = creation

    def alive(self) -> bool:
        return not self.ended

    def describe(self) -> Description:
        return Description("capture", "capture", summary="a CUDA graph capture was begun and never ended")

    def handles(self) -> Iterable[int]:
        return [] if self.graph() is None else [id(self.graph())]


class Cuda(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._torch: Any = sys.modules["torch"]
        self._memory = DeviceMemory(context, self._torch)
        self._driver: ctypes.CDLL | None = None
        self._contexts: list[int] = []
        #: The last call that may have made a context.
        self._touched: Creation | None = None
        self._captures: list[OpenCapture] = []
        self._begun: list[Tracked] = []
        self._settings: list[Setting] = []
        self._has_sticky_error = False
        self._is_cuda_build = self._torch.version.cuda is not None
        current_device = Description("device", "device", "the current CUDA device", action="set")
        self._device = Setting("cuda", current_device, self._torch.cuda.current_device, 0)
        if not self._is_cuda_build:
            return
        torch, cuda = self._torch, self._torch.cuda
        self._device.watch_setter(context, cuda, "set_device")
        # Pinning makes a context that torch.cuda.is_initialized() does not show.
        context.patches.after("cuda", torch.Tensor, "pin_memory", self._touch)
        context.patches.after("cuda", cuda.Stream, "__new__", self._touch)
        context.patches.after("cuda", cuda.CUDAGraph, "capture_begin", self._capture_began)
        context.patches.after("cuda", cuda.CUDAGraph, "capture_end", self._capture_ended)
        cuda._lazy_call(lambda: context.patches.notify("cuda", self._started))
        self._touched = Creation(context.current) if cuda.is_initialized() else None

    def _touch(self, *args: object, **kwargs: object) -> None:
        if self._touched is None and not self._contexts:
            self._touched = self.context.creation()

    def _started(self) -> None:
        self._touch()
        self._memory.record_stacks()
        self._settings.append(self._device)

    def _capture_began(self, result: None, graph: object, *args: object, **kwargs: object) -> None:
        capture = OpenCapture(graph, self.context.creation())
        self._captures.append(capture)
        self._begun.append(capture)

    def _capture_ended(self, result: None, graph: object) -> None:
        for capture in self._captures:
            capture.ended = capture.ended or capture.graph() is graph
        self._captures = [capture for capture in self._captures if not capture.ended]

    def poll(self) -> Iterable[Tracked]:
        if not self._is_cuda_build or self._has_sticky_error:
            return ()
        started = self._torch.cuda.is_initialized()
        if not (started or self._touched or self.context.current.cpu_only):
            return ()
        found: list[Tracked] = [*self._new_contexts(), *self._begun]
        self._begun = []
        if started:
            if error := self._sticky_error():
                self._has_sticky_error = True
                self._memory.forget()
                return [*found, error]
            found += poll_settings(self._settings, self.context)
            found += self._memory.poll(self._contexts, use_reported=bool(found) and self.context.current.cpu_only)
        return found

    def level(self) -> int:
        return self._memory.total()

    def _has_context(self, device: int) -> bool | None:
        """None if there is no such device, or the driver has not been started."""
        if self._driver is None:
            try:
                self._driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            except (OSError, AttributeError):
                cuda = self._torch.cuda
                known = cuda.is_initialized() and device < cuda.device_count()
                return bool(self._torch._C._cuda_hasPrimaryContext(device)) if known else None
        flags, active = ctypes.c_uint(), ctypes.c_int()
        failed = self._driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        return None if failed else bool(active.value)

    def _new_contexts(self) -> Iterator[Tracked]:
        context = self.context
        touched, self._touched = self._touched, None
        stack = touched.stack if touched and touched.scope is context.current else ()
        for device in itertools.count():
            if device in self._contexts:
                continue
            active = self._has_context(device)
            if active is None:
                return
            if active:
                self._contexts.append(device)
                self._watch_stream(device)
                summary = f"a CUDA context was created on cuda:{device} in a cpu_only test"
                yield Context(
                    "cuda", Creation(context.current, stack), Description("context", "context", summary=summary)
                )

    def _watch_stream(self, device: int) -> None:
        def read() -> str:
            stream = self._torch.cuda.current_stream(device).cuda_stream
            return f"{stream:#x}" if stream else "the default"

        description = Description("stream", "stream", f"the stream of cuda:{device}")
        self._settings.append(Setting("cuda", description, read, "the default"))

    def _sticky_error(self) -> Tracked | None:
        if self._captures:
            return None  # a query would break the capture
        # A kernel's error shows only once it has run. Unlike synchronize(), this can't hang.
        deadline = unmocked.monotonic() + _SECONDS_FOR_KERNELS
        for device in self._contexts:
            try:
                while not self._torch.cuda.current_stream(device).query() and unmocked.monotonic() < deadline:
                    unmocked.sleep(0.001)
            except RuntimeError as error:
                message = str(error).partition("\n")[0]
                summary = f"cuda:{device} is left with an error that every later call repeats ({message})"
                check = "capture" if "captur" in message else "sticky_error"  # one that began unseen
                description = Description(check, check, summary=summary)
                return Event("cuda", Creation(self.context.current), description)
        return None


def _explain_fork_after_cuda(failure: Failure) -> Iterator[str]:
    yield "A process that has started CUDA can't use it in a forked child. Use the spawn start method."
    for first in failure.past(Context)[-1:]:
        yield f"The CUDA context was made by {failure.owner_and_line(first)}."


KIND = Kind(
    "cuda",
    Cuda,
    module="torch",
    check_names=("memory", "context", "device", "stream", "capture", "sticky_error"),
    stable_names=True,
    counts_bytes=True,
    timeline_title="CUDA memory",
    kept_on_self="warn",
    advice={
        "device_memory": "Drop the tensor, or keep tensor.item() or tensor.detach().cpu() in its place.",
        "context": "Keep the test off the GPU (pinning memory counts), or remove cpu_only=True.",
        "device": "Use `with torch.cuda.device(...):`, which puts it back.",
        "stream": "Use `with torch.cuda.stream(...):`, which puts it back.",
        "capture": "Use `with torch.cuda.graph(graph):`, or call graph.capture_end() in a `finally`.",
        "sticky_error": "Rerun with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If it is meant, use a subprocess.",
    },
    explanations=(Explanation(r"Cannot re-initialize CUDA in forked subprocess", _explain_fork_after_cuda),),
)
