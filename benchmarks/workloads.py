"""The suites that are timed."""

HOLD_DESCRIPTORS = "import os\nHELD = [os.open(os.devnull, os.O_RDONLY) for _ in range(1000)]\n"


def suite(count, body="pass", prelude=""):
    return f"import pytest\n{prelude}\n@pytest.mark.parametrize('n', range({count}))\ndef test_it(n):\n    {body}\n"


def empty(count=2000):
    return suite(count)


def empty_functions(count=2000):
    return "".join(f"def test_{number}():\n    pass\n" for number in range(count))


def functions_with_descriptors(count=2000):
    return HOLD_DESCRIPTORS + empty_functions(count)


def with_descriptors(count=2000):
    return suite(count, prelude=HOLD_DESCRIPTORS)


def with_all_state(count=2000):
    """Each module is imported that brings more state to watch."""
    return suite(count, prelude="import resource, torch, torch._dynamo, torch._inductor.config")


def deepcopy(count=1000):
    prelude = "import copy\nTREE = {str(n): [list(range(9)), {'a': (n, [])}] for n in range(200)}"
    return suite(count, "copy.deepcopy(TREE)", prelude)


def tensors(count=500):
    return suite(count, "for _ in range(200): torch.ones(4).add(1).sum()", "import torch")


def opens(count=1000):
    return suite(count, "for _ in range(200): open(__file__).close()")


def writes(count=1000):
    return suite(count, "for _ in range(200): open(__file__ + '.log', 'w').close()")


def imports_torch():
    return suite(1, prelude="import torch")


def beside_device_tensors(count=200, *, in_fixture):
    """Clean tests that allocate, beside a fixture's 2,000 tensors.

    The machine's speed varies during a run, so every tenth test times raw snapshots, which the median leaves out.
    """
    return f"""
import pathlib, statistics, timeit, pytest, torch

@pytest.fixture(scope="module", autouse=True)
def weights():
    yield [torch.empty(8, device="cuda") for _ in range(2000)]

@pytest.fixture(scope="module")
def snapshot_times():
    yield (times := [])
    pathlib.Path("snapshot.txt").write_text(str(statistics.median(times)))

@pytest.fixture
def batch():
    return {'torch.empty(8, device="cuda")' if in_fixture else None}

@pytest.mark.parametrize("n", range({count}))
def test_it(n, batch, snapshot_times):
    torch.empty(8, device="cuda")
    if n % 10 == 0:
        snapshot_times += timeit.repeat(torch.cuda.memory_snapshot, number=1, repeat=3)
"""


RANKS = """
import os, torch, torch.distributed as dist, torch.multiprocessing as mp
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

def join_group(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)

def all_reduce():
    dist.all_reduce(torch.ones(1000))
"""


def spawned_ranks():
    return f"""{RANKS}
def rank_main(rank, folder):
    join_group(rank, folder)
    all_reduce()
    dist.destroy_process_group()

def test_it(tmp_path):
    mp.spawn(rank_main, (tmp_path,), nprocs=2)
"""


def pooled_ranks(count=200):
    prelude = f"""{RANKS}
@pytest.fixture(scope="session", autouse=True)
def ranks(tmp_path_factory):
    global POOL
    with mp.get_context("spawn").Pool(2) as POOL:
        folder = tmp_path_factory.mktemp("ranks")
        POOL.starmap(join_group, [(0, folder), (1, folder)], chunksize=1)
        yield
"""
    return suite(count, "POOL.starmap(all_reduce, [(), ()], chunksize=1)", prelude)


def empty_tasks(count=20_000):
    body = f"with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(abs, range({count}), chunksize=1)"
    return suite(1, body, "import multiprocessing")


def empty_scripts(count=20):
    return suite(count, "subprocess.run([sys.executable, '-c', ''], check=True)", "import subprocess, sys")


def polluting(count=1000):
    """The test in the middle changes what `VICTIM` needs. With that, they are `count` tests."""
    test = "def test_{}():\n    {}assert torch.nn.Linear(2, 8)(torch.ones(2)).shape == (8,)\n"
    tests = [test.format(n, "DEFAULTS['width'] = 3\n    " * (n == count // 2)) for n in range(count - 1)]
    return "".join(["import torch\nDEFAULTS = {'width': 8}\n", *tests])


VICTIM = """
import torch
from test_it import DEFAULTS

def test_victim():
    assert torch.nn.Linear(2, DEFAULTS['width']).out_features == 8
"""


def leaking(count=500):
    return suite(count, "KEPT.append(open(__file__))", "KEPT = []")


def seldom_leaking(count, one_in):
    return suite(count, f"KEPT.append(None if len(KEPT) % {one_in} else open(__file__))", "KEPT = []")


def leaking_beside_idle_threads(count, milliseconds):
    """Each test computes for about that long, and every third one leaks a file."""
    prelude = """
import concurrent.futures, http.server, queue, socket, threading
KEPT, POOL, LISTENER = [], concurrent.futures.ThreadPoolExecutor(1), socket.create_server(("127.0.0.1", 0))
POOL.submit(int).result()
SERVER = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
for target in LISTENER.accept, queue.SimpleQueue().get, SERVER.serve_forever:
    threading.Thread(target=target, daemon=True).start()
"""
    return suite(count, f"sum(range({milliseconds * 60_000}))\n    if n % 3 == 0: KEPT.append(open(__file__))", prelude)


def patched_calls():
    """Writes, for each call, its time with 900 descriptors open and with none."""
    return """
import json, mmap, os, socket, sqlite3, timeit

def test_it():
    with open(__file__, "rb") as file:
        calls = {
            "open": lambda: open(__file__).close(),
            "os.open": lambda: os.close(os.open(__file__, os.O_RDONLY)),
            "socket.socket": lambda: socket.socket().close(),
            "mmap.mmap": lambda: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).close(),
            "sqlite3.connect": lambda: sqlite3.connect(":memory:").close(),
        }
        times = {name: [] for name in calls}
        for count in 900, 0:
            held = [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]
            for name, call in calls.items():
                times[name].append(min(timeit.repeat(call, number=200, repeat=5)))
            for fd in held:
                os.close(fd)
    with open("times.json", "w") as file:
        json.dump(times, file)
"""


def big_heap(*, old):
    """One leak beside a million objects. Writes the time of its check, and that of one `gc.collect()`.

    If the leak is `old`, it has outlived a collection, as in any long test, and so costs a full one.
    """
    return f"""
import gc, json, time, timeit, pytest
HEAP, KEPT = [[n] for n in range(1_000_000)], []

@pytest.fixture(scope="module", autouse=True)
def times():
    yield (times := {{}})
    check = times["next"] - times["leaked"]
    with open("times.json", "w") as file:
        json.dump([check, min(timeit.repeat(gc.collect, number=1, repeat=3))], file)

def test_leaks(times):
    KEPT.append(open(__file__))
    {"gc.collect(1)" if old else ""}
    times["leaked"] = time.perf_counter()

def test_next(times):
    times["next"] = time.perf_counter()
"""
