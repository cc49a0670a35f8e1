"""The rows of the state table. Each test leaves its own changed for all that follow."""

import functools
import os
import signal
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

KEPT = []
CAN_COMPILE = torch.__version__ >= "2.1"


class Logs(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Counts(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_first_use_of_the_compiler_an_optimizer_and_workers():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    (torch.compile(model, backend="aot_eager") if CAN_COMPILE else model)(torch.ones(2)).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2


def test_all_put_back(monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
    handle = register_module_forward_hook(print)
    torch.set_float32_matmul_precision("high")
    with torch.autocast("cpu"), torch.inference_mode(), Logs(), Counts(), mock.patch("torch.save") as save:
        import colorsys  # noqa: F401  (an import is an owner of its own, so the state is read here)
    torch.set_float32_matmul_precision("highest")
    handle.remove()
    assert save.mock_calls == []


def test_method_put_back_by_hand():
    original = torch.Tensor.cpu
    torch.Tensor.cpu = None
    torch.Tensor.cpu = original


def test_first_step_wraps_the_optimizers_method():
    torch.optim.AdamW([torch.ones(1, requires_grad=True)]).step()


def test_option_put_back():
    import torch._dynamo

    with torch._dynamo.config.patch(verbose=True):
        assert torch._dynamo.config.verbose


def test_library_dropped():
    cycle = [torch.library.Library("dropped", "DEF")]
    cycle[0].define("scale(Tensor x) -> Tensor")
    cycle.append(cycle)


def test_fails_in_inference_mode():
    mode = torch.inference_mode()
    mode.__enter__()
    pytest.fail("only the traceback keeps the mode on")


def test_variable():
    os.environ["WORLD_SIZE"] = "2"  # expect note state


def test_folder(tmp_path):
    os.chdir(tmp_path)  # expect note state


def test_signal_handler():
    signal.signal(signal.SIGUSR2, functools.partial(print))  # expect note state


def test_precision():
    torch.set_float32_matmul_precision("medium")  # expect warn state


def test_tf32():
    torch.backends.cudnn.allow_tf32 = False  # expect warn state without origin


def test_cudnn():
    torch.backends.cudnn.benchmark = True  # expect warn state without origin


def test_reduction():
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False  # expect warn state without origin


def test_attention():
    torch.backends.cuda.enable_flash_sdp(False)  # expect warn state without origin


def test_option():
    torch._dynamo.config.suppress_errors = True  # expect warn state


def test_nested_option():
    import torch._inductor.config

    torch._inductor.config.triton.cudagraphs = True  # expect warn state


def test_operator():
    KEPT.append(library := torch.library.Library("kept", "DEF"))
    library.define("scale(Tensor x) -> Tensor")  # expect note state
    library.impl("scale", lambda x: x * 2, "CPU")


def test_module_hook():
    register_module_forward_hook(lambda *args: None)  # expect warn state without origin


def test_optimizer_hook():
    register_optimizer_step_post_hook(lambda *args: None)  # expect warn state without origin


def test_function():
    torch.cuda.is_available = lambda: False  # expect warn state without origin


def test_inherited_method():
    torch.Tensor.cuda = lambda self: self  # expect warn state without origin


def test_method_of_a_layer():
    torch.nn.Linear.forward = lambda self, batch: batch  # expect warn state without origin


def test_anomaly_detection():
    torch.autograd.set_detect_anomaly(True)  # expect warn state without origin


def test_autocast():
    torch.autocast("cpu").__enter__()  # expect warn state without origin


def test_function_mode():
    Logs().__enter__()  # expect warn state without origin


def test_default_device_set_to_cpu():
    torch.set_default_device("cpu")  # expect note state without origin


def test_dispatch_mode():
    Counts().__enter__()  # expect warn state without origin


def test_inference_mode():
    KEPT.append(torch.inference_mode())
    KEPT[-1].__enter__()  # expect warn state without origin
    torch.set_grad_enabled(True)
