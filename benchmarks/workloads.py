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
    """Clean tests that allocate, beside a fixture's 2,000 tensors. That fixture also times a raw snapshot."""
    return f"""
import pathlib, statistics, timeit, pytest, torch

@pytest.fixture(scope="module", autouse=True)
def weights():
    yield [torch.empty(8, device="cuda") for _ in range(2000)]

@pytest.fixture(scope="module", autouse=True)
def time_snapshot(weights):
    yield
    seconds = statistics.median(timeit.repeat(torch.cuda.memory_snapshot, number=1, repeat=50))
    pathlib.Path("snapshot.txt").write_text(str(seconds))

@pytest.fixture
def batch():
    return {'torch.empty(8, device="cuda")' if in_fixture else None}

@pytest.mark.parametrize("n", range({count}))
def test_it(n, batch):
    torch.empty(8, device="cuda")
"""


def leaking(count=500):
    return suite(count, "KEPT.append(open(__file__))", "KEPT = []")


def big_heap():
    """One leak, held by nothing that the search can find, among a million objects."""
    prelude = "import ctypes\nHEAP = [[n] for n in range(1_000_000)]"
    return suite(1, "ctypes.pythonapi.Py_IncRef(ctypes.py_object(open(__file__)))", prelude)
