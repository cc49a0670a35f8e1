import importlib.util
import sys
from importlib import metadata

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc to see native descriptors")


def holders(result):
    return {finding["owner"]["name"].partition("::")[2]: finding["holder"] for finding in result.findings}


@pytest.mark.linux
@linux_only
def test_native_descriptors(suite):
    found = holders(suite.check_scenario("native", "--torchguard-strict"))
    kept = "test_epoll_kept", "test_bare_socket_kept", "test_mapped_file_kept", "test_own_database_beside_the_fixtures"
    assert [found[name] for name in kept] == [f"test_native.KEPT[{index}]" for index in (0, 2, 3, 5)]


@pytest.mark.linux
@linux_only
def test_libraries(suite):
    for name in "joblib", "lmdb", "pyarrow":
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")
    found = holders(suite.check_scenario("libraries", "--torchguard-strict"))
    assert found["test_arrow_file_kept"] is None  # nothing shows which file a native object has
    assert found["test_view_of_a_memmap_kept"].startswith("test_libraries.KEPT[3].base")


@pytest.mark.linux
@linux_only
def test_a_native_object_nearby_is_no_proof(suite):
    suite.write("""
        import ctypes, os
        KEPT = [os.scandir()]

        def test_beside_an_old_native_object():
            ctypes.CDLL(None).eventfd(0, 0)

        def test_beside_a_new_one():
            ctypes.CDLL(None).eventfd(0, 0)
            KEPT.append(entries := os.scandir())
            entries.close()
    """)
    result = suite.guarded()
    assert result.verdicts == [
        ("test_beside_a_new_one", "note", "fd"),
        ("test_beside_an_old_native_object", "note", "fd"),
    ]
    assert [note["holder"] for note in result.notes] == [None, None]


def test_a_librarys_pool_is_no_leak_unless_each_call_adds_one(suite):
    library = """
        from concurrent.futures import ThreadPoolExecutor
        shared, registry = None, []

        def run(job):
            global shared
            shared = shared or ThreadPoolExecutor(1)
            return shared.submit(job).result()

        def run_in_new_pool(job):
            registry.append(ThreadPoolExecutor(1))
            return registry[-1].submit(job).result()
    """
    suite.write(library, "site-packages/jobs.py").ini("pythonpath = site-packages").write("""
        import jobs
        def test_reused(): jobs.run(int)
        def test_added(): jobs.run_in_new_pool(int)
    """)
    assert suite.guarded().verdicts == [("test_added", "fail", "thread"), ("test_reused", "note", "thread")]


@pytest.mark.linux
@linux_only
def test_another_programs_fork_server_is_no_singleton(suite):
    suite.write("""
        import subprocess, sys
        TOOL = "import multiprocessing, os, signal\\n"
        TOOL += "multiprocessing.get_context('forkserver').Process(target=signal.pause).start(); os._exit(0)"

        def test_tool():
            subprocess.run([sys.executable, "-c", TOOL], check=True)
    """)
    assert suite.guarded("-otorchguard_grace=0").verdicts == [("test_tool", "fail", "process")]


def test_what_only_a_recorded_warning_or_error_keeps_fails_nothing(suite):
    suite.write("""
        import multiprocessing, subprocess, sys, warnings, pytest

        def test_pool():
            multiprocessing.Pool(1)  # no task, or its own thread may drop it last, and deadlock

        def test_file_in_a_warning():
            warnings.warn(UserWarning(open(__file__)))

        class Recorder:
            def __init__(self):
                self.file = open(__file__)
            def __del__(self):
                raise ValueError

        @pytest.fixture
        def recorder():
            return Recorder()

        def test_finalizer_raises_in_the_test():
            Recorder()

        def test_finalizer_raises_in_our_check(recorder):
            pass

        def test_running_child_is_still_a_leak():
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    """)
    assert suite.guarded("-Wdefault").verdicts == [("test_running_child_is_still_a_leak", "fail", "process")]


@pytest.mark.linux
@pytest.mark.torch
@linux_only
def test_torch_objects(suite):
    suite.setenv("TP_SOCKET_IFNAME", "lo")
    suite.setenv("GLOO_SOCKET_IFNAME", "lo")
    suite.write("""
        import gc, torch
        from torch.distributed import rpc
        KEPT = []

        def start_rpc(folder):
            options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/meet", num_worker_threads=1)
            rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)

        def test_loader_dropped_before_a_collection():
            next(iter(torch.utils.data.DataLoader(range(9), num_workers=1)))
            gc.collect()

        def test_loader_stopped_by_a_collection():
            cycle = [iter(torch.utils.data.DataLoader(range(9), num_workers=1))]
            cycle.append(cycle)
            KEPT.append(vars(cycle[0]).copy())  # or the collector would stall on its queues
            del cycle
            gc.collect()
            KEPT.clear()

        def test_store_kept():
            KEPT.append(torch.distributed.TCPStore("127.0.0.1", 0, 1, True))

        def test_rpc_shut_down(tmp_path):
            start_rpc(tmp_path)
            rpc.shutdown()

        def test_rpc_left_running(tmp_path):
            start_rpc(tmp_path)

        def teardown_module():
            rpc.shutdown()
    """)
    result = suite.guarded("--torchguard-strict")
    found = {finding["owner"]["name"].partition("::")[2]: finding for finding in result.findings}
    assert sorted(found) == ["test_rpc_left_running", "test_store_kept"]
    assert len(result.findings) == 2
    assert "rpc.shutdown()" in found["test_rpc_left_running"]["fix"]
    assert found["test_store_kept"]["holder"] == "test_it.KEPT[0]"
    assert [each for each in result.verdicts if each[2] == "dataloader"] == [
        ("test_loader_stopped_by_a_collection", "note", "dataloader")
    ]


@pytest.mark.linux
@pytest.mark.torch
def test_an_unfinished_asynchronous_save_is_told_to_wait_for_its_future(suite):
    if metadata.version("torch").startswith("2.0."):
        pytest.skip("torch 2.0 has no async_save")
    suite.write("""
        import threading, torch, torch.distributed.checkpoint as dcp
        RESUME = threading.Event()

        class Stuck(dcp.FileSystemWriter):
            def write_data(self, *args):
                RESUME.wait()
                return super().write_data(*args)

        def test_not_awaited(tmp_path):
            dcp.async_save({"weight": torch.ones(1)}, storage_writer=Stuck(tmp_path), no_dist=True)

        def test_awaited(tmp_path):
            RESUME.set()
            dcp.async_save({"weight": torch.ones(1)}, storage_writer=Stuck(tmp_path), no_dist=True).result()
    """)
    (finding,) = suite.guarded().findings
    assert (finding["owner"]["name"], finding["kind"]) == ("test_it.py::test_not_awaited", "thread")
    assert "future.result()" in finding["fix"]
