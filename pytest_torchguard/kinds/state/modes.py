"""What torch's context managers switch on, and a test can leave on."""

import functools
from typing import Any, NamedTuple

from pytest_torchguard.kinds.state.access import Access
from pytest_torchguard.kinds.state.values import identity

_DEFAULT_DEVICE_MODE = 'the mode of set_default_device("cpu")'


def _default_device_mode(torch: Any) -> Any:
    # torch.get_default_device() can make a tensor, and so start CUDA.
    context = torch._GLOBAL_DEVICE_CONTEXT
    return getattr(context, "device_context", context if hasattr(context, "device") else None)


def _set_default_device(torch: Any, device: object) -> None:
    torch.set_default_device(device)
    if device is None and (context := torch._GLOBAL_DEVICE_CONTEXT) is not None:
        vars(context).pop("device_context", None)  # on 2.5 and 2.9, get_default_device() raises if this is None


def default_device(torch: Any) -> Access:
    any_modes = torch._C._len_torch_function_stack

    def read() -> object:
        return getattr(_default_device_mode(torch), "device", None) if any_modes() else None

    # Restoring "cpu" in place of None would leave a mode on the stack.
    return Access(read, functools.partial(_set_default_device, torch), lambda device: str(device or "cpu"))


def deterministic(torch: Any) -> Access:
    enabled, warn_only = torch.are_deterministic_algorithms_enabled, torch.is_deterministic_algorithms_warn_only_enabled
    use = torch.use_deterministic_algorithms
    return Access(
        lambda: (enabled(), warn_only()), lambda value: use(value[0], warn_only=value[1]), lambda value: value[0]
    )


def anomaly_detection(torch: Any) -> Access:
    enabled, checks_nan, put = torch.is_anomaly_enabled, torch.is_anomaly_check_nan_enabled, torch.set_anomaly_enabled
    return Access(lambda: (enabled(), checks_nan()), lambda value: put(*value), lambda value: value[0])


def inference_mode(torch: Any) -> Access:
    manager, entered = torch.inference_mode, []

    def restore(enabled: bool) -> None:
        # It has no setter, and lasts for as long as the context manager that was entered.
        grad_mode = torch.is_grad_enabled()
        entered.append(manager(enabled))
        entered[-1].__enter__()
        torch.set_grad_enabled(grad_mode)

    return Access(torch.is_inference_mode_enabled, restore)


class _Autocast(NamedTuple):
    enabled: tuple[bool, ...]
    dtypes: tuple[object, ...]
    #: How many blocks are open. Until the last is closed, torch keeps its cache of cast weights.
    depth: int
    caches: bool


def autocast(torch: Any) -> Access:
    native = torch._C
    deeper, shallower = native.autocast_increment_nesting, native.autocast_decrement_nesting
    caches = native.is_autocast_cache_enabled
    if hasattr(native, "get_autocast_dtype"):
        devices = [device for device in ("cpu", "cuda", "mps", "xpu") if native._is_autocast_available(device)]
        is_on, dtype_of = native.is_autocast_enabled, native.get_autocast_dtype
        switch, set_dtype = native.set_autocast_enabled, native.set_autocast_dtype
    else:  # before torch 2.4, each device has functions of its own
        devices = ["cpu", "cuda"]
        is_on = _by_device(native.is_autocast_cpu_enabled, native.is_autocast_enabled)
        dtype_of = _by_device(native.get_autocast_cpu_dtype, native.get_autocast_gpu_dtype)
        switch = _by_device(native.set_autocast_cpu_enabled, native.set_autocast_enabled)
        set_dtype = _by_device(native.set_autocast_cpu_dtype, native.set_autocast_gpu_dtype)

    def depth() -> int:
        deeper()  # it has no getter
        return int(shallower())

    def read_all() -> _Autocast:
        return _Autocast(tuple(map(is_on, devices)), tuple(map(dtype_of, devices)), depth(), caches())

    any_is_on = native._is_any_autocast_enabled
    off = read_all()._replace(enabled=(False,) * len(devices), depth=0)

    def read() -> _Autocast:
        return read_all() if any_is_on() or depth() else off

    def restore(value: _Autocast) -> None:
        for device, enabled, dtype in zip(devices, value.enabled, value.dtypes, strict=True):
            switch(device, enabled)
            set_dtype(device, dtype)
        while (now := depth()) != value.depth:
            shallower() if now > value.depth else deeper()
        native.set_autocast_cache_enabled(value.caches)
        native.clear_autocast_cache()

    def plain(value: _Autocast) -> str:
        if value is off:
            return "off"
        states = zip(devices, value.enabled, value.dtypes, strict=True)
        text = " and ".join(f"{dtype} on {device}" for device, enabled, dtype in states if enabled) or "off"
        return f"{text} (blocks open: {value.depth})" if value.depth > any(value.enabled) else text

    return Access(read, restore, plain)


def _by_device(on_cpu: Any, on_cuda: Any) -> Any:
    return lambda device, *args: (on_cpu if device == "cpu" else on_cuda)(*args)


def function_modes(torch: Any) -> Access:
    native = torch._C
    length, mode_at = native._len_torch_function_stack, native._get_function_stack_at

    def read() -> list[object]:
        modes = [mode_at(index) for index in range(length())]
        if not modes or (default := _default_device_mode(torch)) is None:
            return modes
        # Any default device but the CPU is reported as that.
        others = [mode for mode in modes if mode is not default]
        return [_DEFAULT_DEVICE_MODE, *others] if default.device.type == "cpu" else others

    def restore(modes: list[object]) -> None:
        wanted = any(mode is _DEFAULT_DEVICE_MODE for mode in modes)
        if wanted != any(mode is _DEFAULT_DEVICE_MODE for mode in read()):
            _set_default_device(torch, "cpu" if wanted else None)
        for _ in range(length()):
            native._pop_torch_function_stack()
        for mode in _default_device_mode(torch), *modes:
            if mode is not None and mode is not _DEFAULT_DEVICE_MODE:
                native._push_on_torch_function_stack(mode)

    return Access(read, restore, _plain_modes, note_reason=_only_the_default_device)


def _only_the_default_device(before: list[object], after: list[object]) -> str:
    old, new = ([mode for mode in modes if mode is not _DEFAULT_DEVICE_MODE] for modes in (before, after))
    return "the CPU is the default device with or without that mode" if old == new else ""


def dispatch_modes(torch: Any) -> Access:
    length, mode_at = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at

    def read() -> list[Any]:
        return [mode_at(index) for index in range(length())]

    def restore(modes: list[object]) -> None:
        # Popping would not do: as they are entered, these modes also set flags that dynamo reads.
        for mode in reversed(read()):
            if not any(mode is wanted for wanted in modes):
                mode.__exit__(None, None, None)

    return Access(read, restore, _plain_modes)


def _plain_modes(modes: list[object]) -> list[object]:
    return [mode if mode is _DEFAULT_DEVICE_MODE else identity(mode) for mode in modes]
