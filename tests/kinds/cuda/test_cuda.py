import re
from importlib import metadata

import pytest
from packaging.version import Version

MAY_SKIP = {"test_second_device_memory", "test_device_left", "test_address_is_given_out_again"}


def torch_is_2_0():
    return metadata.version("torch").startswith("2.0.")


def records_stacks():
    return Version(metadata.version("torch")) >= Version("2.11")


def finding_of(result, test):
    [finding] = [each for each in result.findings + result.notes if each["owner"]["name"].endswith(test)]
    return finding


def without_origins_of_memory(source):
    """Before torch 2.11 the allocator records no stacks."""
    announced = r"^(?!.*(?:set_device|without origin)).*# expect .*"
    return re.sub(announced, r"\g<0> without origin", source, flags=re.MULTILINE)


def test_scenario(on_cuda, mode):
    edit = without_origins_of_memory if not records_stacks() else str
    result = on_cuda.check_scenario("cuda", *mode, unless_skipped=MAY_SKIP, edit=edit)
    big, loss = finding_of(result, "test_big_tensor"), finding_of(result, "test_loss_with_its_graph")
    assert big["summary"] == "1 device memory block is still allocated on cuda:0 (32 MiB)"
    assert big["holder"] == "test_cuda.KEPT['big']"
    assert loss["summary"] == "3 device memory blocks are still allocated on cuda:0 (8 MiB)"
    assert loss["holder"] == "test_cuda.KEPT['loss']"
    assert "assert_steady" in finding_of(result, "test_native_code_keeps_it")["fix"]


def test_open_capture_and_clean_up(on_cuda):
    on_cuda.write("""
        import pytest, torch
        GRAPHS = []

        def begin():
            torch.cuda.init()
            GRAPHS.append(torch.cuda.CUDAGraph())
            GRAPHS[-1].capture_begin()

        def test_ended():
            with torch.cuda.stream(torch.cuda.Stream()):
                begin()
                GRAPHS.pop().capture_end()

        def test_ended_on_the_wrong_stream():
            with torch.cuda.stream(torch.cuda.Stream()):
                begin()
            with pytest.raises(RuntimeError, match="same stream"):
                GRAPHS[-1].capture_end()

        def test_leaves_stream_and_device():
            torch.cuda.set_stream(torch.cuda.Stream())
            torch.cuda.set_device(torch.cuda.device_count() - 1)

        def test_after():
            torch.cuda.synchronize()  # an open capture forbids this
            assert torch.cuda.current_device() == 0
            assert torch.cuda.current_stream() == torch.cuda.default_stream()
    """)
    result = on_cuda.guarded("--torchguard-cleanup")
    assert result.junit("failure") == ["test_ended_on_the_wrong_stream", "test_leaves_stream_and_device"]
    assert result.findings[0]["subject"] == "capture"


def test_what_torch_keeps_fails_nothing(on_cuda):
    if torch_is_2_0():
        pytest.skip("torch 2.0 can't compile on this Python")
    on_cuda.write("""
        import torch
        KEPT = []

        def multiply():
            weight = torch.empty(8, 8, device="cuda", requires_grad=True)
            product = weight @ weight
            product.sum().backward(retain_graph=True)
            return product

        def test_workspace_of_any_size(monkeypatch):
            monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
            multiply()

        def test_leak_beside_a_new_workspace():
            with torch.cuda.stream(torch.cuda.Stream()):
                KEPT.append(multiply())

        def test_dropout_state():
            torch.nn.RNN(4, 4, num_layers=2, dropout=0.1).cuda()(torch.empty(3, 2, 4, device="cuda"))

        @torch.compile(backend="aot_eager")
        def shift(x):
            return x + torch.tensor([1.0, 2.0], device="cuda")

        def test_compiled_constant():
            shift(torch.empty(2, device="cuda"))

        def test_compiled_model_that_is_kept():
            KEPT.append(torch.compile(torch.nn.PReLU().cuda(), backend="eager"))

        def test_random_state_of_a_graph():
            noisy = torch.compile(lambda x: torch.rand_like(x) + x, backend="cudagraphs")
            for _ in range(3):
                noisy(torch.empty(8, 8, device="cuda"))
    """)
    result = on_cuda.guarded("--torchguard-strict")
    assert result.junit("failure") == ["test_compiled_model_that_is_kept", "test_leak_beside_a_new_workspace"]
    assert result.findings[0]["summary"] == "3 device memory blocks are still allocated on cuda:0 (768 bytes)"
    noted = {owner for owner, severity, _ in result.verdicts if severity == "note"}
    assert noted == {"test_workspace_of_any_size", "test_leak_beside_a_new_workspace"}


def test_constant_in_code_that_inductor_wrote_fails_nothing(on_cuda):
    if torch_is_2_0():
        pytest.skip("torch 2.0 can't compile on this Python")
    on_cuda.write("""
        import torch
        from torch._inductor.codecache import PyCodeCache

        def test_it(monkeypatch, tmp_path):
            monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
            PyCodeCache.load("constant = None").constant = torch.empty(8, device="cuda")
    """)
    assert on_cuda.guarded("--torchguard-strict").verdicts == [("test_it", "note", "cuda")]


def test_what_the_driver_and_other_libraries_keep_fails_nothing(on_cuda):
    on_cuda.setenv("STANDIN_KEEPS", "1")
    on_cuda.write("""
        import ctypes, pytest, torch, torch.distributed as dist

        def make_context(device):
            driver = ctypes.CDLL("libcuda.so.1")
            assert driver.cuInit(0) == 0
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)

        def test_other_library(): make_context(0)

        @pytest.mark.torchguard(cpu_only=True)
        def test_after_it(): pass

        @pytest.fixture(scope="module")
        def second_context(): make_context(1)

        @pytest.mark.torchguard(cpu_only=True)
        def test_with_a_fixtures_context(second_context): pass

        @pytest.mark.skipif(torch.__version__.startswith("2.0."), reason="its NCCL is linked statically")
        def test_nccl(tmp_path):
            dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
            dist.all_reduce(torch.ones(2, device="cuda"))
            dist.destroy_process_group()
    """)
    result = on_cuda.guarded("--torchguard-strict")
    assert (result.status, result.findings) == (0, [])


@pytest.mark.cuda
def test_allocator_without_statistics_switches_nothing_off(simulated):
    simulated.write("""
        import os, torch
        from torch.cuda.memory import CUDAPluggableAllocator, change_current_allocator
        change_current_allocator(CUDAPluggableAllocator(os.environ["LD_PRELOAD"], "standin_alloc", "standin_free"))

        def test_allocates(): torch.empty(4, device="cuda")
        def test_leaves_stream(): torch.cuda.set_stream(torch.cuda.Stream())
    """)
    result = simulated.guarded()
    assert (result.verdicts, result.report["switched_off"]) == ([("test_leaves_stream", "fail", "cuda")], {})
    assert "device memory was not checked, because its allocator has no statistics" in result.output


@pytest.mark.cuda
def test_build_that_calls_itself_rocm(simulated):
    """No ROCm code runs here. It shows that the checks need neither `torch.version.cuda` nor the driver's library."""
    simulated.write("import torch; torch.version.cuda, torch.version.hip = None, '6.4'", "conftest.py")
    simulated.write("""
        import pytest, torch
        KEPT = []

        @pytest.mark.torchguard(cpu_only=True)
        def test_cpu_only(): assert not torch.cuda.is_initialized()

        @pytest.mark.torchguard(cpu_only=True)
        def test_makes_a_stream(): torch.cuda.Stream().query()

        def test_clean(): torch.empty(4, device="cuda")
        def test_leaks(): KEPT.append(torch.empty(4, device="cuda"))
        def test_leaves_stream(): torch.cuda.set_stream(torch.cuda.Stream())
    """)
    failed = ["test_leaks", "test_leaves_stream", "test_makes_a_stream"]
    assert simulated.guarded().verdicts == [(test, "fail", "cuda") for test in failed]


def test_fix_and_acceptance_turn_the_run_green(on_cuda):
    source = """
import torch
from pytest_torchguard import torchguard
KEPT = []
{mark}
def test_it(): KEPT.append(torch.empty(1, device="cuda"){fix})
"""
    message = on_cuda.write(source.format(mark="", fix="")).guarded().failure_of("test_it")
    assert "tensor.detach().cpu()" in message
    assert on_cuda.write(source.format(mark="", fix=".detach().cpu()")).guarded().status == 0
    assert on_cuda.write(source.format(mark=re.search(r"or accept +(.*)", message)[1], fix="")).guarded().status == 0


def test_users_own_history_and_statistics_keep_working(on_cuda):
    if not records_stacks():
        pytest.skip("the plugin records no history on this torch")
    on_cuda.write("""
        import torch
        KEPT = []

        def test_records():
            torch.cuda.memory._record_memory_history()
            torch.empty(1 << 20, device="cuda")

        def test_reads_and_stops():
            assert torch.cuda.max_memory_allocated() >= 4 << 20
            assert torch.cuda.memory_reserved() > 0
            assert "alloc" in [event["action"] for event in torch.cuda.memory._snapshot()["device_traces"][0]]
            torch.cuda.memory._record_memory_history(None)

        def test_leaks():
            KEPT.append(torch.empty(1, device="cuda"))
    """)
    result = on_cuda.guarded()
    assert result.junit("failure") == ["test_leaks"]
    assert result.findings[0]["origin"]["function"] == "test_leaks"


def test_allocator_without_snapshots_falls_back_to_totals(on_cuda):
    on_cuda.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    on_cuda.write("""
        import torch
        KEPT = []
        def test_clean(): torch.empty(1024, device="cuda")
        def test_leaks(): KEPT.append(torch.empty(1024, device="cuda"))
        def test_replaces(): KEPT[0] = torch.empty(1024, device="cuda")
        def test_native(): torch.cuda.caching_allocator_alloc(4096)
        def test_after(): torch.empty(1024, device="cuda")
    """)
    result = on_cuda.guarded()
    assert result.verdicts == [("test_leaks", "fail", "cuda"), ("test_native", "note", "cuda")]
    assert "only totals were compared" in result.output


FORKS = """
import multiprocessing, torch
def allocate(): torch.empty(1, device="cuda")
{cause}
def test_victim():
    child = multiprocessing.get_context("fork").Process(target=allocate)
    child.start()
    child.join()
    assert child.exitcode == 0
"""


def test_guard_leaves_cuda_usable_in_a_fork(on_cuda):
    assert on_cuda.write(FORKS.format(cause="def test_before(): torch.ones(1)")).guarded().status == 0


@pytest.mark.parametrize(
    ("cause", "named"),
    [("def test_cause(): allocate()", "test_it.py::test_cause"), ("allocate()", "the import of test_it.py")],
    ids=["test", "import"],
)
def test_failed_fork_names_who_made_the_context(on_cuda, cause, named):
    explanation = on_cuda.write(FORKS.format(cause=cause)).guarded().explanation_of("test_victim")
    assert f"The CUDA context was made by {named}, at test_it.py:2" in explanation


def test_pinned_persistent_loader_that_is_dropped(on_cuda):
    on_cuda.write("""
        import torch
        def test_it():
            list(torch.utils.data.DataLoader(torch.arange(8), num_workers=2, persistent_workers=True, pin_memory=True))
    """)
    assert on_cuda.guarded().status == 0


def test_late_native_call_is_named_for_driver_shutting_down(on_cuda):
    if torch_is_2_0():
        pytest.skip("torch 2.0 does not export this function")
    on_cuda.write("""
        import ctypes, torch
        def test_before(): pass
        def test_extension():
            synchronize = ctypes.CDLL("libc10_cuda.so")._ZN3c104cuda18device_synchronizeEv
            ctypes.CDLL(None)["__cxa_atexit"](synchronize, None, None)
            torch.empty(1, device="cuda")
    """)
    result = on_cuda.guarded()
    assert result.verdicts == [("test_extension", "fail", "exit")]
    assert result.findings[0]["subject"] == "driver_shutting_down"


@pytest.mark.cuda
def test_cpu_only_run_makes_no_extra_driver_call(simulated):
    simulated.write("""
        import torch
        KEPT = []
        def test_plain(): torch.ones(2).sum()
        def test_leaks(): KEPT.append(torch.ones(2).share_memory_())
        def test_trains(): torch.ones(2, requires_grad=True).sum().backward()
        def test_after(): pass
    """)

    def calls(name, run):
        simulated.setenv("STANDIN_LOG", str(simulated.path / name))
        run()
        return sorted(line.split()[3] for line in (simulated.path / name).read_text().splitlines())

    assert calls("guarded", simulated.guarded) == calls("bare", simulated.plain) != []


BACKWARD = """
import time, torch
{masking}
def test_backward():
    weight = torch.tensor(3.0, requires_grad=True)
    (weight * weight).backward()
    time.sleep(0.2)  # autograd's new device threads must get the GIL once, and give no sign of it
"""


@pytest.fixture
def on_torch_2_0(simulated):
    if not torch_is_2_0():
        pytest.skip("torch 2.1 fixed this crash")
    simulated.setenv("STANDIN_HOLD", "cudaSetDevice")
    simulated.setenv("STANDIN_HOLD_MS", "8000")  # under the 10 s for which autograd waits at exit
    return simulated


@pytest.mark.cuda
def test_cpu_backward_on_torch_2_0(on_torch_2_0, mode):
    result = on_torch_2_0.write(BACKWARD.format(masking="def test_before(): pass")).guarded(*mode)
    assert result.verdicts == [("test_backward", "fail", "exit")]
    assert "driver shutting down" in result.findings[0]["summary"]
    assert "torch 2.1 fixed" in result.findings[0]["fix"]


@pytest.mark.cuda
def test_isolate_unmasks_it(on_torch_2_0):
    suite = on_torch_2_0.write(BACKWARD.format(masking="def test_masks(): torch.cuda.is_available()"))
    assert suite.guarded().status == 0
    assert suite.guarded("--torchguard-isolate").verdicts == [("test_backward", "fail", "exit")]


def test_history_is_recorded_only_where_it_cannot_deadlock(on_cuda):
    on_cuda.write(f"""
        import torch
        def test_it():
            tensor = torch.empty(1, device="cuda")
            block = torch.cuda.memory_snapshot()[0]["blocks"][0]
            assert bool(block.get("frames") or block.get("history")) is {records_stacks()}
    """)
    assert on_cuda.guarded().status == 0


def test_no_method_of_tensor_is_replaced(on_cuda):
    on_cuda.write("import torch; BEFORE = dict(vars(torch.Tensor))", "conftest.py")
    on_cuda.write("""
        import conftest, torch
        def test_it():
            torch.ones(1, device="cuda")
            assert dict(vars(torch.Tensor)) == conftest.BEFORE
    """)
    assert on_cuda.guarded().status == 0


def test_mocks_of_torch_cuda_switch_nothing_off(on_cuda):
    on_cuda.write("""
        import pytest, torch
        from unittest import mock
        KEPT = []
        NAMES = "Stream", "current_stream", "default_stream", "current_device", "device", "stream", "memory_snapshot"

        @pytest.fixture(scope="class")
        def mocks():
            with mock.patch.multiple(torch.cuda, **dict.fromkeys(NAMES, mock.DEFAULT)):
                yield

        class TestMocked:
            def test_starts_cuda(self, mocks): torch.empty(1, device="cuda")
            def test_leaks(self, mocks): KEPT.append(torch.empty(1, device="cuda"))

        def test_leaves_stream(): torch.cuda.set_stream(torch.cuda.Stream())
    """)
    result = on_cuda.guarded()
    assert result.verdicts == [("test_leaks", "fail", "cuda"), ("test_leaves_stream", "fail", "cuda")]
    assert result.report["switched_off"] == {}


def test_memory_is_said_to_be_unchecked_without_caching(on_cuda):
    on_cuda.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    result = on_cuda.write(
        "import torch\nKEPT = []\ndef test_it(): KEPT.append(torch.empty(1, device='cuda'))"
    ).guarded()
    assert "nothing found; device memory was not checked, because torch's caching allocator is off" in result.output


def test_kept_graph_with_a_pool_is_a_note(on_cuda):
    if torch_is_2_0():
        pytest.skip("torch 2.0 does not tell a segment's pool")
    on_cuda.write("""
        import torch
        KEPT = []

        def capture():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                torch.empty(1 << 22, device="cuda")
            return graph

        def test_dropped(): capture()
        def test_kept(): KEPT.append(capture())
        def test_reset():
            KEPT.append(capture())
            KEPT[-1].reset()
    """)
    result = on_cuda.guarded("--torchguard-strict")
    assert (result.status, result.verdicts) == (0, [("test_kept", "note", "cuda")])
    assert (result.notes[0]["subject"], result.notes[0]["holder"]) == ("graph_pool", "test_it.KEPT[0]")
