import ctypes

import pytest
import torch

KEPT = {}
TWO_DEVICES = pytest.mark.skipif("torch.cuda.device_count() < 2", reason="needs two devices")


@pytest.mark.torchguard(cpu_only=True)
def test_cpu_only():
    torch.ones(2).sum()


@pytest.mark.torchguard(cpu_only=True)
def test_cpu_only_pins():
    torch.ones(4).pin_memory()  # expect fail cuda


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


def test_cublas_workspace():
    weight = torch.empty(8, 8, device="cuda", requires_grad=True)
    (weight @ weight).sum().backward()


def test_tensor_of_a_workspaces_size():
    KEPT["big"] = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")  # expect fail cuda


def test_free_hides_a_leak():
    KEPT["first"] = torch.empty(1, device="cuda")  # expect fail cuda


def test_tensor_in_a_cycle():
    cycle = [torch.empty(1, device="cuda")]
    cycle.append(cycle)


@pytest.fixture(scope="module")
def model():
    return {"weight": torch.empty(8, device="cuda", requires_grad=True)}


def test_gradient_and_graph_belong_to_the_fixture(model):
    model["weight"].sum().backward()
    model["loss"] = (model["weight"] * 2).sin().sum()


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
@pytest.mark.skipif(torch.__version__.startswith("2.0."), reason="torch 2.0 notes stacks on one device only")
def test_second_device_memory():
    KEPT["second"] = torch.empty(1, device="cuda:1")  # expect fail cuda


@TWO_DEVICES
def test_device_left():
    torch.cuda.set_device(1)  # expect fail cuda


def test_device_repaired():
    torch.cuda.set_device(0)


def test_sticky_error():  # expect fail cuda without origin
    if fault := getattr(ctypes.CDLL(None), "standin_fault", None):
        fault(710)
    else:
        torch.ones(1, device="cuda")[torch.tensor([9], device="cuda")]


def test_after_the_sticky_error():
    pass
