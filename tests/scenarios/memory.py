"""The large tensors here are mostly empty, because pages that are never touched cost no RAM."""

import functools
import gc

import numpy
import pytest
import torch

LARGE = 20_000_000  # float32 numbers, which take 76.29 MiB
KEPT, ZOO, ARRAYS, LOSSES, VIEWS, MAPPED, GROWING = [], {}, {}, [], [], [], []
SCRAPS, LATEST = [], {}
MADE_AT_IMPORT = torch.empty(LARGE)


@functools.cache
def load_table():
    return torch.empty(LARGE)


def test_model():  # expect note memory without origin
    SCRAPS.append(torch.ones(1))
    ZOO["large"] = torch.nn.BatchNorm1d(1)
    ZOO["large"].weight.data = torch.empty(LARGE)


def test_cached():  # expect note memory without origin
    assert len(load_table()) == LARGE


def test_many_small_tensors():  # expect note memory without origin
    KEPT.extend(torch.empty(20_000) for _ in range(1200))


def test_view_of_an_array():  # expect note memory without origin
    ARRAYS["frames"] = ({"first": numpy.empty(LARGE, "float32")[:1]},)


def test_views_count_once():  # expect note memory without origin
    tensor = torch.empty(LARGE)
    VIEWS.extend([*tensor.chunk(4), tensor.numpy(), torch.from_numpy(tensor.numpy()[5:])])


def test_views_of_too_little():
    tensor = torch.empty(LARGE // 2)
    SCRAPS.extend([tensor, tensor[:], tensor.numpy(), tensor.expand(4, -1)])


@pytest.mark.parametrize("turn", range(3))
def test_each_leaves_a_part(turn):  # expect note memory without origin
    KEPT.append(torch.empty(LARGE // 2))


def test_loss_keeps_its_graph():  # expect note memory without origin
    if not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch does not show what a graph has saved")
    LOSSES.append(torch.ones(1, requires_grad=True).expand(LARGE).exp().sum())


def test_sparse():  # expect note memory without origin
    KEPT.append(torch.sparse_coo_tensor(torch.zeros(1, 1), torch.empty(1, LARGE), check_invariants=False))


def test_loaded_script_module(tmp_path):  # expect note memory without origin
    module = torch.nn.Identity()
    module.register_buffer("table", torch.empty(LARGE))
    torch.jit.save(torch.jit.script(module), str(tmp_path / "module"))
    KEPT.append(torch.jit.load(str(tmp_path / "module")))


def test_freed():
    assert len(torch.empty(LARGE)) == LARGE


def test_garbage():  # expect note memory without origin
    cycle = [torch.empty(LARGE), numpy.empty(LARGE)]
    cycle.append(cycle)
    gc.collect()


def test_no_new_data():
    KEPT.extend([torch.empty(LARGE, device="meta"), MADE_AT_IMPORT[:]])


def test_bytes():  # expect note memory without origin
    KEPT.append(bytes(4 * LARGE))


def test_arrays_can_still_be_resized():
    ARRAYS["frames"][0]["first"].base.resize(LARGE + 1, refcheck=False)


def test_first_of_a_swap():  # expect note memory without origin
    LATEST["output"] = torch.empty(LARGE)


def test_swap_leaves_no_more():
    LATEST["output"] = torch.empty(LARGE)


def test_keeps_until_the_next():
    LATEST["input"] = torch.empty(LARGE)


def test_gives_it_back():
    del LATEST["input"]


def test_fails_with_a_local():
    tensor = torch.empty(LARGE)
    assert len(tensor) == 0


@pytest.fixture
def batch():
    return torch.empty(LARGE)


def test_function_fixture(batch):
    assert len(batch) == LARGE


class TestSelf:
    def test_attribute(self):  # expect note memory without origin
        self.output = torch.empty(LARGE)


class TestFixtures:
    @pytest.fixture(scope="class")
    @classmethod
    def holder(cls):
        return torch.empty(LARGE, requires_grad=True), {}

    def test_gradient_is_the_fixtures(self, holder):
        holder[0].grad = torch.empty(LARGE)

    def test_only_its_own_part(self, holder):  # expect note memory without origin
        holder[1]["tensor"] = torch.empty(2 * LARGE)
        KEPT.append(torch.empty(LARGE))

    def test_last_user(self, holder):
        holder[1]["array"] = numpy.empty(LARGE)


@pytest.fixture(scope="module")
def careless():  # expect note memory without origin
    KEPT.append(torch.empty(LARGE))


def test_uses_careless(careless):
    assert KEPT


def test_mapped_tensor(tmp_path):  # expect note memory without origin
    MAPPED.append(torch.from_file(str(tmp_path / "buffer"), shared=True, size=1024)[:1])


def test_mapping_dropped(tmp_path):
    assert len(torch.from_file(str(tmp_path / "buffer"), shared=True, size=1024)) == 1024


def test_mapped_array_is_an_open_file(tmp_path):
    KEPT.append(numpy.memmap(tmp_path / "array", mode="w+", shape=4 * LARGE))  # expect fail fd


def test_shared_tensor_is_shm():
    KEPT.append(torch.empty(1024).share_memory_())  # expect fail shm


def test_steady_keeps_losses(leak_guard):  # expect note memory without origin
    weights = torch.ones(1000, requires_grad=True)
    leak_guard.assert_steady(lambda: GROWING.append(weights.sum()), warmup=1, repeats=2)


def test_steady_names_large_arrays_once(leak_guard):  # expect note memory without origin
    leak_guard.assert_steady(lambda: GROWING.append(numpy.empty(LARGE, "float32")), warmup=1, repeats=2)


def test_steady_training(leak_guard):
    weights, buffer = torch.ones(1000, requires_grad=True), numpy.empty(9)

    def step():
        LATEST["loss"] = weights.exp().sum()
        LATEST["loss"].backward()
        buffer.resize(9, refcheck=False)

    leak_guard.assert_steady(step, warmup=1, repeats=2)
    buffer.resize(99, refcheck=False)
