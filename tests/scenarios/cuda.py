import ctypes

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

KEPT = {}
TORCH_2_0 = torch.__version__.startswith("2.0.")
NO_STACKS = torch.__version__ < "2.11"
TWO_DEVICES = pytest.mark.skipif("torch.cuda.device_count() < 2", reason="needs two devices")


@pytest.mark.torchguard(cpu_only=True)
def test_cpu_only():
    torch.ones(2).sum()


@pytest.mark.torchguard(cpu_only=True)
def test_cpu_only_pins():
    torch.ones(4).pin_memory()  # expect fail cuda without origin


def test_first_block_kept():
    KEPT["first"] = torch.empty(1, device="cuda")  # expect fail cuda


def test_tensor_dropped():
    torch.empty(1 << 20, device="cuda")


@pytest.mark.torchguard(cpu_only=True)
def test_cpu_only_allocates():
    torch.empty(1, device="cuda")  # expect fail cuda without origin


@pytest.mark.torchguard(cpu_only=True)
def test_cpu_only_after_others_used_cuda():
    torch.ones(2).sum()


def test_big_tensor():
    KEPT["big"] = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")  # expect fail cuda


def test_free_hides_a_leak():
    KEPT["first"] = torch.empty(1, device="cuda")  # expect fail cuda


@pytest.mark.skipif(NO_STACKS, reason="without stacks, the new block looks like the old one")
def test_address_is_given_out_again():
    address = KEPT.pop("big").data_ptr()
    KEPT["again"] = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")  # expect fail cuda
    assert KEPT["again"].data_ptr() == address


@pytest.fixture
def batch():
    return torch.empty(2 << 20, device="cuda")  # expect fail cuda of test_keeps_its_fixture


def test_uses_its_fixture(batch):
    pass


def test_keeps_its_fixture(batch):
    KEPT["batch"] = batch


def test_loss_with_its_graph():
    hidden = torch.empty(1 << 20, device="cuda", requires_grad=True).sin()
    hidden = hidden.cos()
    KEPT["loss"] = hidden.sum()  # expect fail cuda


def test_weight_with_its_gradient():
    KEPT["weight"] = torch.empty(8, device="cuda", requires_grad=True)  # expect fail cuda
    KEPT["weight"].sum().backward()


def test_global_hook():
    seen = [torch.empty(1, device="cuda")]  # expect fail cuda
    register_module_forward_hook(lambda *args: seen.reverse())  # expect warn state without origin


def test_native_code_keeps_it():
    torch.cuda.caching_allocator_alloc(512)  # expect note cuda


def test_tensor_in_a_cycle():
    cycle = [torch.empty(1, device="cuda")]
    cycle.append(cycle)


@pytest.fixture(scope="module")
def model():
    return {"weight": torch.empty(8, device="cuda", requires_grad=True)}


def test_gradient_and_graph_belong_to_the_fixture(model):
    model["weight"].sum().backward()
    model["loss"] = (model["weight"] * 2).sin().sum()


@pytest.fixture(scope="module")
def table():
    return torch.nn.Embedding(10, 4, sparse=True).cuda()


def test_sparse_gradient_belongs_to_the_fixture(table):
    table(torch.zeros(3, dtype=torch.long, device="cuda")).sum().backward()


class TestOnSelf:
    def test_tensor_on_self(self):
        self.tensor = torch.empty(1, device="cuda")  # expect warn cuda


def test_steady_step(leak_guard):
    state = {}
    leak_guard.assert_steady(lambda: state.update(loss=torch.empty(1, device="cuda")))
    with leak_guard.block():
        torch.empty(1, device="cuda")


def test_step_keeps_each_loss(leak_guard):
    losses = []
    leak_guard.assert_steady(lambda: losses.append(torch.empty(1, device="cuda")))  # expect fail cuda


def test_step_leaks_in_native_code(leak_guard):
    leak_guard.assert_steady(lambda: torch.cuda.caching_allocator_alloc(512), warmup=0)  # expect fail cuda


def test_block_keeps_a_tensor(leak_guard):
    with leak_guard.block():
        tensor = torch.empty(1, device="cuda")  # expect fail cuda
    del tensor


def test_stream_put_back():
    with torch.cuda.stream(torch.cuda.Stream()):
        pass


def test_stream_left():
    torch.cuda.set_stream(torch.cuda.Stream())  # expect fail cuda without origin


def test_stream_repaired():
    torch.cuda.set_stream(torch.cuda.default_stream())


@TWO_DEVICES
def test_second_device_memory():
    KEPT["second"] = torch.empty(1, device="cuda:1")  # expect fail cuda


@TWO_DEVICES
def test_device_left():
    torch.cuda.set_device(1)  # expect fail cuda


def test_device_repaired():
    torch.cuda.set_device(0)


@pytest.mark.skipif(TORCH_2_0, reason="torch 2.0 can't recover from this")
def test_capture_that_fails():
    values, graph = torch.empty(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError):
            values.sum().item()
        with pytest.raises(RuntimeError):
            graph.capture_end()


def test_sticky_error():  # expect fail cuda without origin
    if fault := getattr(ctypes.CDLL(None), "standin_fault", None):
        fault(710)
    else:
        torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")]


def test_after_the_sticky_error():
    pass
