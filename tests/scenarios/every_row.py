"""Change it, restore it, use it: for every row of the state table, under clean-up."""

import multiprocessing
import os
import resource
import signal
import warnings

import pytest
import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import backends
from torch.nn.modules import module
from torch.optim import optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

KEPT = []
MATMUL = backends.cuda.matmul


class Logs(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Counts(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def enter(manager):
    KEPT.append(manager)
    manager.__enter__()


def flag(owner, name):
    return lambda: setattr(owner, name, not getattr(owner, name)), lambda: getattr(owner, name)


def attention(name):
    def read():
        return getattr(backends.cuda, f"{name}_sdp_enabled")()

    return lambda: getattr(backends.cuda, f"enable_{name}_sdp")(not read()), read


def hook(register, **options):
    def registries():
        members = {**vars(module), **vars(optimizer)}
        return {name: repr(value) for name, value in members.items() if name.startswith("_global_")}

    return lambda: register()(lambda *args: None, **options), registries


def default_device():
    return torch.empty(1).device, getattr(torch, "get_default_device", str)(), torch._C._len_torch_function_stack()


def precision():
    return torch.get_float32_matmul_precision(), MATMUL.allow_tf32, backends.cudnn.allow_tf32


def newer_precision(owner, value):
    return lambda: owner().fp32_precision and setattr(owner(), "fp32_precision", value), precision


def define_operator():
    KEPT.append(library := torch.library.Library("rows", "DEF"))
    library._destroy  # noqa: B018  (without it, torch can't remove an operator)
    library.define("scale(Tensor x) -> Tensor")


def operator_is_defined():
    return any(name == "rows::scale" for name in torch._C._dispatch_get_all_op_names())


def limit():
    return resource.getrlimit(resource.RLIMIT_NOFILE)


#: A row's name, perhaps with a variant; a change; and what a later test can see of it.
ROWS = {
    "env.*": (lambda: os.environ.update(RANK="3"), lambda: os.environ.get("RANK")),
    "cwd": (lambda: os.chdir(".."), os.getcwd),
    "signal.*": (lambda: signal.signal(signal.SIGUSR1, print), lambda: signal.getsignal(signal.SIGUSR1)),
    "fd_limit": (lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit()[0] - 1, limit()[1])), limit),
    "start_method": (lambda: multiprocessing.set_start_method("spawn", force=True), multiprocessing.get_start_method),
    "sharing_strategy": (
        lambda: torch.multiprocessing.set_sharing_strategy("file_system"),
        torch.multiprocessing.get_sharing_strategy,
    ),
    "default_dtype": (lambda: torch.set_default_dtype(torch.float64), lambda: torch.ones(1).dtype),
    "num_threads": (lambda: torch.set_num_threads(torch.get_num_threads() + 1), torch.get_num_threads),
    "default_device": (lambda: torch.set_default_device("meta"), default_device),
    "deterministic": (lambda: torch.use_deterministic_algorithms(True), torch.are_deterministic_algorithms_enabled),
    "grad_mode": (lambda: torch.set_grad_enabled(False), torch.is_grad_enabled),
    "inference_mode": (lambda: enter(torch.inference_mode()), lambda: torch.ones(1).is_inference()),
    "autocast": (lambda: enter(torch.autocast("cpu")), lambda: (torch.ones(1, 1) @ torch.ones(1, 1)).dtype),
    "anomaly_detection": (lambda: torch.autograd.set_detect_anomaly(True), torch.is_anomaly_enabled),
    "function_modes": (lambda: enter(Logs()), default_device),
    "function_modes of the CPU": (lambda: torch.set_default_device("cpu"), default_device),
    "function_modes of a device": (lambda: enter(torch.device("meta")), default_device),
    "dispatch_modes": (lambda: enter(Counts()), _get_current_dispatch_mode_stack),
    "fp32_precision high": (lambda: torch.set_float32_matmul_precision("high"), precision),
    "fp32_precision medium": (lambda: torch.set_float32_matmul_precision("medium"), precision),
    "fp32_precision of cuBLAS": (flag(MATMUL, "allow_tf32")[0], precision),
    "fp32_precision of cuDNN": (flag(backends.cudnn, "allow_tf32")[0], precision),
    "fp32_precision newer": newer_precision(lambda: backends, "tf32"),
    "fp32_precision newer of cuBLAS": newer_precision(lambda: MATMUL, "tf32"),
    "fp32_precision newer of cuDNN": newer_precision(lambda: backends.cudnn.conv, "ieee"),
    "matmul.allow_fp16_reduced_precision_reduction": flag(MATMUL, "allow_fp16_reduced_precision_reduction"),
    "matmul.allow_bf16_reduced_precision_reduction": flag(MATMUL, "allow_bf16_reduced_precision_reduction"),
    "matmul.allow_fp16_accumulation": flag(MATMUL, "allow_fp16_accumulation"),
    "cudnn.enabled": flag(backends.cudnn, "enabled"),
    "cudnn.benchmark": flag(backends.cudnn, "benchmark"),
    "cudnn.deterministic": flag(backends.cudnn, "deterministic"),
    "mkldnn.enabled": flag(backends.mkldnn, "enabled"),
    "attention.flash": attention("flash"),
    "attention.mem_efficient": attention("mem_efficient"),
    "attention.math": attention("math"),
    "attention.cudnn": attention("cudnn"),
    "dynamo.*": flag(torch._dynamo.config, "suppress_errors"),
    "inductor.*": flag(torch._inductor.config.triton, "cudagraphs"),
    "functorch.*": flag(torch._functorch.config, "debug_assert"),
    "compiler.*": (lambda: setattr(torch.compiler.config, "job_id", "1"), lambda: torch.compiler.config.job_id),
    "hook.* forward": hook(lambda: module.register_module_forward_hook),
    "hook.* always called": hook(lambda: module.register_module_forward_hook, always_call=True),
    "hook.* full backward": hook(lambda: module.register_module_full_backward_hook),
    "hook.* backward": hook(lambda: module.register_module_backward_hook),
    "hook.* of optimizers": hook(lambda: optimizer.register_optimizer_step_post_hook),
    "operator.*": (define_operator, operator_is_defined),
    "torch.*": (lambda: setattr(torch.nn.Linear, "forward", print), lambda: torch.nn.Linear.forward),
    "torch.* inherited": (lambda: setattr(torch.Tensor, "sum", print), lambda: torch.Tensor.sum),
}
BEFORE = {}


@pytest.mark.parametrize("step", ["change", "use"])
@pytest.mark.parametrize("name", ROWS)
def test_row(name, step):
    change, look = ROWS[name]
    if step == "use" and name not in BEFORE:
        pytest.skip("this torch lacks it")
    if step == "change":
        try:
            before = look()
            change()
        except (AttributeError, AssertionError, TypeError):
            pytest.skip("this torch lacks it")
        BEFORE[name] = before
        return
    assert look() == BEFORE[name]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert default_device()[0].type == "cpu"
