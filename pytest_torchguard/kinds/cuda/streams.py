"""What a test can leave on a stream: another current stream, an open graph capture, or a kernel's error."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_torchguard.kinds.cuda.allocator import CudaEvent
from pytest_torchguard.kinds.cuda.graphs import Captured
from pytest_torchguard.kinds.state.settings import Setting
from pytest_torchguard.system.unmocked import wait_until
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.tracked import Creation, Description, Tracked

_SECONDS_FOR_KERNELS = 1.0
_OPEN_CAPTURE = Description("capture", "capture", summary="a CUDA graph capture was begun and never ended")


#: A stream's id, device index and device type.
_Stream = tuple[int, int, int]


class OpenCapture(Tracked):
    kind = "cuda"

    def __init__(self, streams: Streams, graph: object, stream: _Stream, creation: Creation) -> None:
        self._streams = streams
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
        with self._streams.on(self.stream):
            graph.capture_end()
        return "ended the capture"


class Streams:
    """It uses torch's native calls. Those of `torch.cuda` look `Stream` and others up by name, and tests mock them."""

    def __init__(self, context: TrackerContext, torch: Any) -> None:
        self._context = context
        self._torch = torch
        self._native = torch._C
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

    def _current(self, device: int) -> _Stream:
        stream: _Stream = self._native._cuda_getCurrentStream(device)
        return stream

    def _set(self, stream: _Stream) -> None:
        device = self._native._cuda_getDevice()
        self._native._cuda_setStream(**_named(stream))
        self._native._cuda_setDevice(device)  # that has changed the current device too

    @contextlib.contextmanager
    def on(self, stream: _Stream) -> Iterator[None]:
        device, before = self._native._cuda_getDevice(), self._current(stream[1])
        self._native._cuda_setStream(**_named(stream))
        try:
            yield
        finally:
            self._native._cuda_setStream(**_named(before))
            self._native._cuda_setDevice(device)

    def _object(self, stream: _Stream) -> Any:
        return self._native._CudaStreamBase(**_named(stream))

    def _capture_began(self, result: None, graph: object, *args: object, **kwargs: object) -> None:
        capture = OpenCapture(self, graph, self._current(self._native._cuda_getDevice()), self._context.creation())
        for earlier in self._open:
            earlier.ended |= earlier.stream == capture.stream  # a stream has one capture at a time
        self._open.append(capture)
        self._context.add(capture)

    def _capture_ended(self, result: None, graph: object) -> None:
        for capture in self._open:
            capture.ended |= capture.graph() is graph
        self._context.add(Captured(graph, self._torch, self._context))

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
        default = self._native._cuda_getDefaultStream(device)
        return Setting(
            "cuda",
            Description("stream", "stream", f"the stream of cuda:{device}"),
            lambda: self._current(device),
            default,
            restore=self._set,
            plain=lambda stream: "the default" if stream == default else f"{self._object(stream).cuda_stream:#x}",
        )

    def _is_capturing(self, stream: _Stream) -> bool:
        try:
            with self.on(stream):
                return bool(self._native._cuda_isCurrentStreamCapturing())
        except RuntimeError:  # a sticky error, which is reported by itself
            return False

    def _look_for_errors(self, devices: list[int]) -> list[Tracked]:
        # A kernel's error shows only once it has run. Unlike synchronize(), this can't hang.
        for device in devices:
            try:
                if not (is_idle := self._object(self._current(device)).query)():
                    with self._context.clock.paused():
                        wait_until(is_idle, _SECONDS_FOR_KERNELS)
            except RuntimeError as error:
                return self._query_failed(device, error)
        self._in_unseen_capture = False
        return []

    def _query_failed(self, device: int, error: RuntimeError) -> list[Tracked]:
        creation = Creation(self._context.current)
        try:
            self._native._cudart.cudaMemGetInfo(device)  # a capture allows this, but a sticky error allows nothing
        except RuntimeError:
            self.has_sticky_error = True
            message = str(error).partition("\n")[0]
            summary = f"cuda:{device} is left with an error that every later call repeats ({message})"
            return [CudaEvent(creation, Description("sticky_error", "sticky_error", summary=summary))]
        # Native code or another library has begun a capture.
        reported, self._in_unseen_capture = self._in_unseen_capture, True
        return [] if reported else [CudaEvent(creation, _OPEN_CAPTURE)]


def _named(stream: _Stream) -> dict[str, int]:
    return dict(zip(("stream_id", "device_index", "device_type"), stream, strict=True))
