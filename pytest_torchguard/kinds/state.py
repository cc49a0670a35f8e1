"""Process-wide settings of torch, multiprocessing and the OS."""

from collections.abc import Callable, Iterable
from typing import Any

from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.settings import Setting, poll_settings
from pytest_torchguard.tracking.tracked import Description, Tracked

_ADVICE = {
    "sharing_strategy": "Put it back with torch.multiprocessing.set_sharing_strategy(previous).",
    "start_method": "Use multiprocessing.get_context(method), which changes nothing for other tests.",
    "default_dtype": "Put it back with torch.set_default_dtype(previous).",
    "default_device": "Use `with torch.device(...):`, which puts it back.",
    "grad_mode": "Use `with torch.no_grad():` or `with torch.set_grad_enabled(...):`.",
    "deterministic": "Put it back with torch.use_deterministic_algorithms(previous).",
    "num_threads": "Put it back with torch.set_num_threads(previous).",
    "fd_limit": "Put it back with resource.setrlimit(RLIMIT_NOFILE, previous).",
}
_WARN_REASON = "it leaks no resource, but later tests run with it"


class Settings(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        self._settings: list[Setting] = []
        # Nobody can change a setting before the module that has its setter is imported.
        context.imports.when_loaded("state", "resource", self._watch_limit)
        context.imports.when_loaded("state", "multiprocessing", self._watch_start_method)
        context.imports.when_loaded("state", "torch", self._watch_torch)

    def _watch(self, name: str, title: str, read: Callable[[], object], *setter: Any) -> None:
        setting = Setting("state", Description(name, name, title, warn_reason=_WARN_REASON), read, read())
        if setter:
            setting.watch_setter(self.context, *setter)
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
        watch("sharing_strategy", "the sharing strategy", sharing.get_sharing_strategy, sharing, "set_sharing_strategy")
        watch("default_dtype", "the default dtype", torch.get_default_dtype, torch, "set_default_dtype")
        watch("default_device", "the default device", default_device, torch, "set_default_device")
        watch("grad_mode", "grad mode", torch.is_grad_enabled)  # its setter is too frequent to patch
        watch("deterministic", "use_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
        watch("num_threads", "the thread count", torch.get_num_threads, torch, "set_num_threads")

    def poll(self) -> Iterable[Tracked]:
        return poll_settings(self._settings, self.context) if self._settings else ()


KIND = Kind("state", Settings, advice=_ADVICE, action="set", check_names=tuple(_ADVICE), stable_names=True)
