"""Process-wide settings of torch, multiprocessing and the OS."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from pytest_torchguard.trackers.base import Suspect
from pytest_torchguard.trackers.changes import Setting, poll_settings
from pytest_torchguard.trackers.scene import Scene


class State:
    kinds: tuple[str, ...] = ("state",)

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._settings: list[Setting] = []
        # Nobody can change a setting before the module that has its setter is imported.
        scene.imports.when_loaded("state", "resource", self._watch_limit)
        scene.imports.when_loaded("state", "multiprocessing", self._watch_start_method)
        scene.imports.when_loaded("state", "torch", self._watch_torch)

    def _watch(self, name: str, title: str, read: Callable[[], object], *setter: Any) -> None:
        setting = Setting("state", name, title, read, read())
        if setter:
            setting.watch_setter(self._scene, *setter)
        self._settings.append(setting)

    def _watch_limit(self, resource: Any) -> None:
        get, which = resource.getrlimit, resource.RLIMIT_NOFILE
        self._watch("fd_limit", "the limit on open files", lambda: get(which)[0], resource, "setrlimit")

    def _watch_start_method(self, multiprocessing: Any) -> None:
        context = multiprocessing.context._default_context

        def read() -> object:
            # The public getter would fix the method, and unset means the default anyway.
            return (context._actual_context or context._default_context)._name

        self._watch("start_method", "the start method", read, multiprocessing, "set_start_method")

    def _watch_torch(self, torch: Any) -> None:
        def default_device() -> str:
            # torch.get_default_device() can make a tensor, and so start CUDA.
            context = torch._GLOBAL_DEVICE_CONTEXT
            return str(getattr(getattr(context, "device_context", context), "device", "cpu"))

        sharing = torch.multiprocessing
        watch = self._watch
        watch(
            "sharing_strategy",
            "the sharing strategy",
            sharing.get_sharing_strategy,
            sharing,
            "set_sharing_strategy",
        )
        watch("default_dtype", "the default dtype", torch.get_default_dtype, torch, "set_default_dtype")
        watch("default_device", "the default device", default_device, torch, "set_default_device")
        watch("grad_mode", "grad mode", torch.is_grad_enabled)  # its setter is too frequent to patch
        watch("deterministic", "use_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
        watch("num_threads", "the thread count", torch.get_num_threads, torch, "set_num_threads")

    def poll(self) -> Iterable[Suspect]:
        return poll_settings(self._settings, self._scene) if self._settings else ()
