import re
from importlib import metadata

import pytest

NEED_TWO_DEVICES = {"test_second_device_memory", "test_device_left"}


def torch_is_2_0():
    return metadata.version("torch").startswith("2.0.")


def test_scenario(on_cuda, mode):
    result = on_cuda.check_scenario("cuda", *mode, unless_skipped=NEED_TWO_DEVICES)
    assert "1 device memory block is still allocated on cuda:0 (32 MiB)" in result.output
    assert "test_cuda.KEPT['big']" in result.output


def test_open_capture(on_cuda):
    on_cuda.write("""
        import torch
        GRAPHS = []

        def capture(end):
            torch.cuda.init()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                graph.capture_end() if end else GRAPHS.append(graph)

        def test_ended(): capture(end=True)
        def test_left_open(): capture(end=False)
        def test_after(): pass
    """)
    assert on_cuda.guarded().verdicts == [("test_left_open", "fail", "cuda")]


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
    if torch_is_2_0():
        pytest.skip("torch 2.0 has another history API")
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
        def test_after(): torch.empty(1024, device="cuda")
    """)
    result = on_cuda.guarded()
    assert (result.verdicts, result.junit("failure")) == ([("test_leaks", "fail", "cuda")], ["test_leaks"])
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
