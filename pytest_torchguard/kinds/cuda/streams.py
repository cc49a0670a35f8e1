"""What a test can leave on a stream: another current stream, an open graph capture, or a kernel's error."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from pytest_torchguard.kinds.cuda.allocator import CudaEvent
from pytest_torchguard.kinds.state.settings import Setting
from pytest_torchguard.system.unmocked import wait_until
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

_SECONDS_FOR_KERNELS = 1.0
_OPEN_CAPTURE = Description("capture", "capture", summary="a CUDA graph capture was begun and never ended")


class OpenCapture(Tracked):
    kind = "cuda"

    def __init__(self, graph: object, stream: Any, creation: Creation) -> None:
        self.graph = weakref.ref(graph)
        self.stream = stream
        self.ended = False
        self.creation = creation

    def alive(self) -> bool:
        return not self.ended

    def describe(self) -> Description:
        return _OPEN_CAPTURE

    def handles(self) -> Iterable[int]:
        return [] if self.graph() is None else [id(self.graph())]

    def after_exit(self) -> None:
        return None

    def release(self) -> str:
        graph: Any = self.graph()
        if graph is None:
            raise NotReleased("its CUDAGraph has been dropped")
        with sys.modules["torch"].cuda.stream(self.stream):
            graph.capture_end()
        return "ended the capture"


class Streams:
    def __init__(self, context: TrackerContext, torch: Any) -> None:
        self._context = context
        self._cuda = torch.cuda
        self._current_stream = torch.cuda.current_stream
        self._settings: dict[int, Setting] = {}
        self._open: list[OpenCapture] = []
        self._in_unseen_capture = False
        self.has_sticky_error = False
        # `with torch.cuda.graph(...)` calls these too (pytorch torch/cuda/graphs.py).
        context.patches.after("cuda", torch.cuda.CUDAGraph, "capture_begin", self._capture_began)
        context.patches.after("cuda", torch.cuda.CUDAGraph, "capture_end", self._capture_ended)

    @property
    def settings(self) -> Iterable[Setting]:
        """The current stream of each device that has a context."""
        return self._settings.values()

    def _capture_began(self, result: None, graph: object, *args: object, **kwargs: object) -> None:
        capture = OpenCapture(graph, self._current_stream(), self._context.creation())
        for earlier in self._open:
            earlier.ended |= earlier.stream == capture.stream  # a stream has one capture at a time
        self._open.append(capture)
        self._context.add(capture)

    def _capture_ended(self, result: None, graph: object) -> None:
        for capture in self._open:
            capture.ended |= capture.graph() is graph

    def poll(self, devices: list[int]) -> list[Tracked]:
        for device in devices:
            if device not in self._settings:
                self._settings[device] = self._watch_current_stream(device)
        # A capture_end() that raised has usually ended the capture, but not always. Only the driver knows.
        for capture in self._open:
            capture.ended = capture.ended or not self._is_capturing(capture.stream)
        self._open = [capture for capture in self._open if not capture.ended]
        return [] if self._open else self._look_for_errors(devices)  # a query would break the capture

    def _watch_current_stream(self, device: int) -> Setting:
        def restore(stream: object) -> None:
            with self._cuda.device(device):  # set_stream() also changes the current device
                self._cuda.set_stream(stream)

        return Setting(
            "cuda",
            Description("stream", "stream", f"the stream of cuda:{device}"),
            lambda: self._current_stream(device),
            self._cuda.default_stream(device),
            restore=restore,
            plain=lambda stream: f"{stream.cuda_stream:#x}" if stream.cuda_stream else "the default",
        )

    def _is_capturing(self, stream: Any) -> bool:
        try:
            with self._cuda.stream(stream):
                return bool(self._cuda.is_current_stream_capturing())
        except RuntimeError:  # a sticky error, which is reported by itself
            return False

    def _look_for_errors(self, devices: list[int]) -> list[Tracked]:
        # A kernel's error shows only once it has run. Unlike synchronize(), this can't hang.
        for device in devices:
            try:
                wait_until(self._current_stream(device).query, _SECONDS_FOR_KERNELS)
            except RuntimeError as error:
                return self._query_failed(device, error)
        self._in_unseen_capture = False
        return []

    def _query_failed(self, device: int, error: RuntimeError) -> list[Tracked]:
        creation = Creation(self._context.current)
        try:
            self._cuda.mem_get_info(device)  # a capture allows this, but a sticky error allows nothing
        except RuntimeError:
            self.has_sticky_error = True
            message = str(error).partition("\n")[0]
            summary = f"cuda:{device} is left with an error that every later call repeats ({message})"
            return [CudaEvent(creation, Description("sticky_error", "sticky_error", summary=summary))]
        # Native code or another library has begun a capture.
        reported, self._in_unseen_capture = self._in_unseen_capture, True
        return [] if reported else [CudaEvent(creation, _OPEN_CAPTURE)]
