"""In each suite `test_cause` does the harm, and the report of `test_victim` must name it."""

import textwrap

import pytest

PRELUDE = "import contextlib, resource, socket, pytest\nKEPT = []\n"
TORCH = "import torch, torch.distributed as dist\nfrom torch.utils.data import DataLoader\n"

WITHOUT_TORCH = {
    "descriptors": (
        """
        def test_small(): KEPT.append(open(__file__))
        def test_cause(): KEPT.extend(open(__file__) for _ in range(70))
        def test_victim(request):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit))
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, limit[1]))
            with contextlib.ExitStack() as files:
                for _ in range(60):
                    files.enter_context(open(__file__))
        """,
        ["the limit is 100", "test_cause holds 70 descriptors, most from test_it.py:5"],
    ),
    "port": (
        """
        def test_cause(): KEPT.append(socket.create_server(("127.0.0.1", 0)))
        def test_victim(): socket.create_server(KEPT[0].getsockname())
        """,
        ["is held by test_it.py::test_cause, at test_it.py:4"],
    ),
}
WITH_TORCH = {
    "dead_worker": (
        """
        @pytest.fixture(scope="module")
        def batches():
            batches = iter(DataLoader(torch.arange(4), num_workers=1))
            assert batches._worker_result_queue._reader.poll(60)
            return batches
        def test_cause(batches): batches._workers[0].terminate()
        def test_victim(batches): next(batches)
        """,
        ["During test_it.py::test_cause, worker", "exited with status 0", "stopped at test_it.py:11 in test_cause"],
    ),
    "shared_memory": (
        """
        def test_cause(): KEPT.append(torch.ones(1 << 18).share_memory_())
        def test_victim(): raise RuntimeError("unable to write to file </torch_1_2_3>: No space left on device (28)")
        """,
        ["/dev/shm holds", "test_cause holds 1 shared object (1 MiB)"],
    ),
    "checkpoint": (
        """
        def test_cause():
            KEPT.append(torch._C.PyTorchFileWriter("model.pt"))
            KEPT[0].write_record("data/0", bytes(200_000), 200_000)
        def test_victim(): torch.load("model.pt")
        """,
        ["model.pt is still unfinished: test_it.py::test_cause, at test_it.py:7"],
    ),
    "inherited_iterator": (
        """
        def test_cause(): KEPT.append(iter(DataLoader(range(9), num_workers=1)))
        def test_victim():
            child = torch.multiprocessing.get_context("fork").Process(target=KEPT[0]._workers[0].is_alive)
            child.start()
            child.join()
            assert child.exitcode == 0
        """,
        ["inherited a live DataLoader iterator", "started by test_it.py::test_cause"],
    ),
    "process_group": (
        """
        def start(): dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        def test_cause(): start()
        def test_victim(): start()
        """,
        ["The present one was made by test_it.py::test_cause"],
    ),
}


@pytest.mark.linux
@pytest.mark.parametrize(
    ("source", "phrases"),
    [pytest.param(PRELUDE + textwrap.dedent(s), p, id=name) for name, (s, p) in WITHOUT_TORCH.items()]
    + [
        pytest.param(PRELUDE + TORCH + textwrap.dedent(s), p, id=name, marks=pytest.mark.torch)
        for name, (s, p) in WITH_TORCH.items()
    ],
)
def test_victims_report_names_the_cause(suite, source, phrases):
    suite.setenv("GLOO_SOCKET_IFNAME", "lo")
    explanation = suite.write(source).guarded().explanation_of("test_victim")
    for phrase in phrases:
        assert phrase in explanation


@pytest.mark.linux
def test_explanation_crosses_xdist_and_other_failures_get_none(suite, mode):
    suite.write(PRELUDE + textwrap.dedent(WITHOUT_TORCH["port"][0]) + "def test_other(): assert False")
    result = suite.guarded(*mode)
    assert "test_cause" in result.explanation_of("test_victim")
    assert result.explanation_of("test_other") == ""
