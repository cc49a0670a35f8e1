"""All of torch's state that is watched. To watch more, add a row here or in `process.py`, and name it in the docs."""

from typing import Any

from pytest_torchguard.kinds.state import compiler, modes, operators, precision, registries
from pytest_torchguard.kinds.state.access import Access, Row, calls


def _setting(name: str, noun: str, getter: str, setter: str, module: str = "torch") -> Row:
    fix = f"Put it back with {module}.{setter}(previous)."
    return Row(name, noun, module, calls(getter, setter), fix, setter)


def _cudnn(flag: str) -> Row:
    access = calls(f"_C._get_cudnn_{flag}", f"_C._set_cudnn_{flag}")
    fix = f'Use monkeypatch.setattr(torch.backends.cudnn, "{flag}", ...), which puts it back.'
    return Row(f"cudnn.{flag}", f"torch.backends.cudnn.{flag}", "torch", access, fix)


def _attention(backend: str) -> Row:
    access = calls(f"_C._get_{backend}_sdp_enabled", f"_C._set_sdp_use_{backend}")
    fix = "Use `with torch.nn.attention.sdpa_kernel(...):`, which puts it back."
    return Row(f"attention.{backend}", f"the attention back end {backend}_sdp_enabled", "torch", access, fix)


def _matmul(flag: str) -> Row:
    def access(torch: Any) -> Access | None:
        both = calls(f"_C._get_cublas_{flag}", f"_C._set_cublas_{flag}")(torch)
        # In newer versions, some of these flags are pairs. The public setter takes either form.
        return both and both._replace(restore=lambda value: setattr(torch.backends.cuda.matmul, flag, value))

    fix = f'Use monkeypatch.setattr(torch.backends.cuda.matmul, "{flag}", ...), which puts it back.'
    return Row(f"matmul.{flag}", f"torch.backends.cuda.matmul.{flag}", "torch", access, fix)


def _options(name: str, module: str) -> Row:
    fix = f'Use `with {module}.patch({{"*": ...}}):`, which puts it back.'
    return Row(f"{name}.*", f"{module}.*", module, compiler.Options, fix)


_REMOVE_HOOK = "Call remove() on the handle that the register function returned."

ROWS = (
    # torch's defaults
    _setting(
        "sharing_strategy",
        "the sharing strategy",
        "get_sharing_strategy",
        "set_sharing_strategy",
        "torch.multiprocessing",
    ),
    _setting("default_dtype", "the default dtype", "get_default_dtype", "set_default_dtype"),
    _setting("num_threads", "the thread count", "get_num_threads", "set_num_threads"),
    Row(
        "default_device",
        "the default device",
        "torch",
        modes.default_device,
        "Use `with torch.device(...):`, which puts it back.",
        "set_default_device",
    ),
    Row(
        "deterministic",
        "use_deterministic_algorithms",
        "torch",
        modes.deterministic,
        "Put it back with torch.use_deterministic_algorithms(previous).",
    ),
    # Modes. Their setters are called too often to be patched.
    Row(
        "grad_mode",
        "grad mode",
        "torch",
        calls("is_grad_enabled", "set_grad_enabled"),
        "Use `with torch.no_grad():` or `with torch.set_grad_enabled(...):`.",
    ),
    Row("inference_mode", "inference mode", "torch", modes.inference_mode, "Use `with torch.inference_mode():`."),
    Row("autocast", "autocast", "torch", modes.autocast, "Use `with torch.autocast(...):`."),
    Row(
        "anomaly_detection",
        "anomaly detection",
        "torch",
        modes.anomaly_detection,
        "Use `with torch.autograd.set_detect_anomaly(True):`.",
    ),
    Row(
        "function_modes",
        "the stack of torch function modes",
        "torch",
        modes.function_modes,
        "Enter a mode in a `with` block. To undo set_default_device(), pass it None.",
    ),
    Row(
        "dispatch_modes",
        "the stack of dispatch modes",
        "torch",
        modes.dispatch_modes,
        "Enter a mode in a `with` block.",
    ),
    # Back ends
    Row(
        "fp32_precision",
        "the float32 precision",
        "torch",
        precision.precision,
        "Put it back in a `finally` block or a fixture, in the spelling that changed it.",
        "set_float32_matmul_precision",
    ),
    *map(_matmul, ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")),
    _matmul("allow_fp16_accumulation"),
    *map(_cudnn, ("enabled", "benchmark", "deterministic")),
    Row(
        "mkldnn.enabled",
        "torch.backends.mkldnn.enabled",
        "torch",
        calls("_C._get_mkldnn_enabled", "_C._set_mkldnn_enabled"),
        'Use monkeypatch.setattr(torch.backends.mkldnn, "enabled", ...), which puts it back.',
    ),
    *map(_attention, ("flash", "mem_efficient", "math", "cudnn")),
    # The compiler
    _options("dynamo", "torch._dynamo.config"),
    _options("inductor", "torch._inductor.config"),
    _options("functorch", "torch._functorch.config"),
    _options("compiler", "torch.compiler.config"),
    # What is added to torch
    Row("hook.*", "the process-wide * hook", "torch.nn.modules.module", registries.Hooks, _REMOVE_HOOK),
    Row("hook.*", "the process-wide * hook", "torch.optim.optimizer", registries.Hooks, _REMOVE_HOOK),
    Row(
        "operator.*",
        "the custom operator",
        "torch.library",
        operators.Operators,
        "Register it at the top of a module, or in a torch.library.Library that the test then drops.",
        warns=False,
    ),
    Row(
        "torch.*",
        "torch.*",
        "torch",
        registries.Functions,
        "Use monkeypatch.setattr() or mock.patch(), which put it back.",
    ),
)
