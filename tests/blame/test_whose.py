"""Nothing is blamed on a test, signalled or unlinked unless it is proven to be that test's own."""

import sys

import psutil
import pytest

pytestmark = pytest.mark.linux

CLEANUP = "--torchguard-cleanup"
OPTIONAL_AT_IMPORT = """
    try:
        import not_installed
    except ImportError as error:
        WHY_MISSING = error
"""
REMEMBERS = """
    ERRORS = []

    def try_it(file):
        try:
            import not_installed
        except ImportError as error:
            ERRORS.append(error)
"""


@pytest.mark.parametrize("flags", [(), (CLEANUP,)], ids=["guard", "cleanup"])
def test_what_an_older_object_makes_for_itself(suite, flags):
    suite.check_scenario("older_objects", "-otorchguard_grace=0.1", *flags)


def test_what_the_test_cannot_release(suite):
    suite.write(OPTIONAL_AT_IMPORT, "site-packages/optional_at_import.py").write(
        REMEMBERS, "site-packages/remembers.py"
    )
    result = suite.ini("pythonpath = site-packages").check_scenario("unreleasable", "-v", "-otorchguard_grace=1")
    [terminated] = [note for note in result.notes if note["subject"] == "mp_process"]
    assert terminated["details"]["stopped at"].endswith("in test_terminated_child\n    worker.terminate()")


@pytest.mark.torch
def test_tensors_that_become_shared_and_torchs_own_cycle(suite):
    suite.write("import torch; SAMPLES = [torch.ones(1)]", "late.py").write("""
        import pytest, torch
        from torch.utils.data import DataLoader, TensorDataset

        DATA, SAMPLES, KEPT = TensorDataset(torch.arange(2)), [[torch.ones(1)]], []

        def test_epoch():
            import late
            data = torch.utils.data.ConcatDataset([DATA, SAMPLES, late.SAMPLES])
            assert len(list(DataLoader(data, num_workers=1, multiprocessing_context="spawn"))) == 4
            assert late.SAMPLES[0].is_shared()

        def test_own_tensor():
            KEPT.append(torch.ones(1).share_memory_())

        def test_error_in_a_worker():
            try:
                list(DataLoader(range(8), num_workers=1, collate_fn=lambda batch: 1 / 0))
            except ZeroDivisionError:
                pass
    """)
    assert suite.guarded("--torchguard-strict").verdicts == [("test_own_tensor", "fail", "shm")]


def test_store_that_an_older_dataset_opens_on_first_use(suite):
    pytest.importorskip("lmdb")
    suite.write("""
        import lmdb

        class Shards:
            env = None
            def __len__(self):
                self.env = self.env or lmdb.open("train")
                return 0

        DATA, KEPT = Shards(), []

        def test_uses(): len(DATA)
        def test_leaks(): KEPT.append(lmdb.open("own"))
    """)
    assert suite.guarded().verdicts == [("test_leaks", "fail", "fd"), ("test_uses", "note", "fd")]


def test_clean_up_leaves_a_librarys_pool_alone(suite):
    library = """
        import functools, multiprocessing

        @functools.cache
        def pool(): return multiprocessing.Pool(1)
    """
    suite.write(library, "site-packages/pools.py").ini("pythonpath = site-packages\ntorchguard_fail = process")
    suite.write("import pools\ndef test_one(): pools.pool()\ndef test_two(): assert pools.pool().map(abs, [-1]) == [1]")
    result = suite.guarded(CLEANUP)
    assert result.junit("failure") == ["test_one"]
    assert result.findings[0]["fix"] == "Leave it running: the library's later calls need it."


SERVER = """
    import os, psutil, pytest, subprocess
    WORKERS = []
    DAEMON = "sleep 60 >/dev/null 2>&1 & echo $!"

    @pytest.fixture(scope="session")
    def server():
        script = f"while read job; do pids=\\"$pids $($job sh -c '{DAEMON}')\\"; echo ${{pids##* }}; done; kill $pids"
        with subprocess.Popen(["sh", "-c", script], stdin=-1, stdout=-1, text=True) as process:
            yield process

    @pytest.mark.parametrize("job", ["", "env -i"], ids=["with", "without"])
    def test_submits(server, job):
        subprocess.run(["true"])
        print(job, file=server.stdin, flush=True)
        WORKERS.append(int(server.stdout.readline()))

    def test_own_daemon(server): os.system(DAEMON)
    def test_own_session(server): subprocess.run(DAEMON, shell=True, env={}, start_new_session=True)
    def test_workers_live(server): assert all(map(psutil.pid_exists, WORKERS))
"""


def test_orphans_beside_a_fixtures_server(suite, mode):
    result = suite.write(SERVER).guarded(CLEANUP, "-otorchguard_grace=0.2", "-otorchguard_fail=fd", *mode)
    assert result.verdicts == [
        ("test_own_daemon", "fail", "process"),
        ("test_own_session", "fail", "process"),
        ("test_submits[without]", "note", "process"),
    ]
    assert result.junit("failure") == ["test_own_daemon", "test_own_session"]


def test_orphan_of_a_script_that_ran_exec_pytest(suite):
    script = """
        mkfifo go done
        ( read line < go; sh -c 'sleep 60 >/dev/null 2>&1 & echo $! > pid'; echo > done ) &
        exec "$@"
    """
    suite.write(script, "entrypoint.sh").write("""
        import subprocess
        def test_it(): subprocess.run("echo > go; cat done", shell=True)
    """)
    flags = "--torchguard", "--torchguard-json=report.json", CLEANUP, "-otorchguard_fail=process"
    with suite.started("sh", "entrypoint.sh", *suite.pytest_command(*flags)) as process:
        [finding] = suite.finish(process).findings
        assert "fails by" in finding["details"]
        assert psutil.Process(int((suite.path / "pid").read_text())).status() != psutil.STATUS_ZOMBIE


def test_segment_that_another_process_has_made_under_the_same_name(suite):
    suite.write(f"""
        import os, subprocess
        from multiprocessing.shared_memory import SharedMemory
        NAME = f"torchguard_test_{{os.getpid()}}"

        def test_hands_over():
            SharedMemory(NAME, create=True, size=8).close()
            code = f"import os; os.unlink('/dev/shm/{{NAME}}'); open('/dev/shm/{{NAME}}', 'w').write('theirs')"
            subprocess.run([{sys.executable!r}, "-c", code], check=True)

        def test_it_is_still_there(): SharedMemory(NAME).unlink()
    """)
    result = suite.guarded(CLEANUP)
    assert (result.status, result.verdicts) == (0, [])
