"""CUDA contexts, the current device and stream, graph captures and sticky errors.

A probe that starts the driver breaks fork and hides crashes at exit. So nothing here talks to CUDA
until the tests have, except one query in `cpu_only` tests that leaves a cold driver cold.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Event, Facts, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.changes import Setting, poll_settings
from pytest_torchguard.trackers.cuda_memory import DeviceMemory
from pytest_torchguard.trackers.scene import Scene

_SECONDS_FOR_KERNELS = 1.0


class Context(Event):
    """Recorded for every owner, to explain a failed fork. It is a finding only under `cpu_only`."""

    def alive(self) -> bool:
        return self.birth.tenure.cpu_only


class OpenCapture(Suspect):
    kind = "cuda"

    def __init__(self, graph: object, birth: Birth) -> None:
        self.graph = weakref.ref(graph)
        self.ended = False
        self.birth = birth

    def alive(self) -> bool:
        return not self.ended

    def describe(self) -> Facts:
        return Facts("capture", "capture", summary="a CUDA graph capture was begun and never ended")

    def handles(self) -> Iterable[int]:
        return [] if self.graph() is None else [id(self.graph())]


class Cuda:
    kinds: tuple[str, ...] = ("cuda",)

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._torch: Any = None
        self._driver: ctypes.CDLL | None = None
        self._contexts: list[int] = []
        #: The last call that may have made a context.
        self._touched: Birth | None = None
        self._captures: list[OpenCapture] = []
        self._begun: list[Suspect] = []
        self._settings: list[Setting] = []
        self._poisoned = False
        scene.imports.when_loaded("cuda", "torch", self._patch)

    def _patch(self, torch: Any) -> None:
        if torch.version.cuda is None:
            return
        scene, cuda = self._scene, torch.cuda
        self._torch = torch
        self._memory = DeviceMemory(scene, torch)
        self._device = Setting("cuda", "device", "the current CUDA device", cuda.current_device, 0)
        self._device.watch_setter(scene, cuda, "set_device")
        # Pinning makes a context that torch.cuda.is_initialized() does not show.
        scene.patches.after("cuda", torch.Tensor, "pin_memory", self._touch)
        scene.patches.after("cuda", cuda.Stream, "__new__", self._touch)
        scene.patches.after("cuda", cuda.CUDAGraph, "capture_begin", self._capture_began)
        scene.patches.after("cuda", cuda.CUDAGraph, "capture_end", self._capture_ended)
        cuda._lazy_call(lambda: scene.patches.notify("cuda", self._started))
        self._touched = Birth(scene.current) if cuda.is_initialized() else None

    def _touch(self, *args: object, **kwargs: object) -> None:
        if self._touched is None and not self._contexts:
            self._touched = self._scene.birth()

    def _started(self) -> None:
        self._touch()
        self._memory.record_stacks()
        self._settings.append(self._device)

    def _capture_began(self, result: None, graph: object, *args: object, **kwargs: object) -> None:
        capture = OpenCapture(graph, self._scene.birth())
        self._captures.append(capture)
        self._begun.append(capture)

    def _capture_ended(self, result: None, graph: object) -> None:
        for capture in self._captures:
            capture.ended = capture.ended or capture.graph() is graph
        self._captures = [capture for capture in self._captures if not capture.ended]

    def poll(self) -> Iterable[Suspect]:
        if self._torch is None or self._poisoned:
            return ()
        started = self._torch.cuda.is_initialized()
        if not (started or self._touched or self._scene.current.cpu_only):
            return ()
        found: list[Suspect] = [*self._new_contexts(), *self._begun]
        self._begun = []
        if started:
            if error := self._sticky_error():
                self._poisoned = True
                self._memory.forget()
                return [*found, error]
            found += poll_settings(self._settings, self._scene)
            found += self._memory.poll(self._contexts, quiet=bool(found) and self._scene.current.cpu_only)
        return found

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

    def _new_contexts(self) -> Iterator[Suspect]:
        scene = self._scene
        touched, self._touched = self._touched, None
        stack = touched.stack if touched and touched.tenure is scene.current else ()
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
                yield Context("cuda", Birth(scene.current, stack), Facts("context", "context", summary=summary))

    def _watch_stream(self, device: int) -> None:
        def read() -> str:
            stream = self._torch.cuda.current_stream(device).cuda_stream
            return f"{stream:#x}" if stream else "the default"

        self._settings.append(Setting("cuda", "stream", f"the stream of cuda:{device}", read, "the default"))

    def _sticky_error(self) -> Suspect | None:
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
                facts = Facts(check, check, summary=summary)
                return Event("cuda", Birth(self._scene.current), facts)
        return None
