import multiprocessing
import resource

import pytest
import torch
import torch.distributed as dist


def test_start_method_fixed_to_its_default():
    multiprocessing.get_start_method()


def test_start_method():
    multiprocessing.set_start_method("spawn", force=True)  # expect warn state


def test_default_dtype():
    torch.set_default_dtype(torch.float64)  # expect warn state


def test_default_dtype_repaired():
    torch.set_default_dtype(torch.float32)


def test_default_device():
    torch.set_default_device("meta")  # expect warn state


def test_default_device_repaired():
    torch.set_default_device(None)


def test_sharing_strategy():
    torch.multiprocessing.set_sharing_strategy("file_system")  # expect warn state


def test_grad_mode():
    torch.set_grad_enabled(False)  # expect warn state without origin


def test_deterministic():
    torch.use_deterministic_algorithms(True)  # expect warn state without origin


def test_fd_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))  # expect warn state


@pytest.fixture(scope="module")
def half():
    torch.set_default_dtype(torch.float16)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def more_threads():
    torch.set_num_threads(torch.get_num_threads() + 1)  # expect warn state


def test_under_fixtures_that_change_settings(half, more_threads):
    assert torch.ones(1).dtype == torch.float16


@pytest.fixture(autouse=True, scope="module")
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


def one_rank():
    return {"store": dist.TCPStore("127.0.0.1", 0, 1, is_master=True), "rank": 0, "world_size": 1}


def test_first_store():
    one_rank()["store"].set("step", "1")


def test_group_destroyed():
    dist.init_process_group("gloo", **one_rank())
    dist.all_reduce(torch.ones(2))
    dist.destroy_process_group()


@pytest.fixture(scope="class")
def world():
    dist.init_process_group("gloo", **one_rank())
    yield
    dist.destroy_process_group()


class TestUnderAGroup:
    def test_subgroup_goes_with_the_default_group(self, world):
        assert dist.new_group([0]).size() == 1


def test_group_left():
    dist.init_process_group("gloo", **one_rank())  # expect fail distributed
    dist.new_group([0])


def test_subgroup_of_a_leaked_group():
    dist.new_group([0])
