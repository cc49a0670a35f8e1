"""For each kind: the fix that the message gives, and its "or accept" line, both turn the run green."""

import re

import pytest

PRELUDE = """
import atexit, multiprocessing, subprocess, threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from pytest_torchguard import torchguard
KEPT = []
def keep(thing): KEPT.append(thing); return thing
"""
TORCH = """
import torch
from torch.utils.data import DataLoader
class Drains:
    def __init__(self): self.reader = multiprocessing.Pipe()[0]
    def __del__(self): self.reader and self.reader.recv()
    def close(self): self.reader = None
"""
# name: the leak, the words of the advice, and the line that follows it
WITHOUT_TORCH = {
    "fd": ("file = keep(open(__file__))", "file.close()", None),
    "thread": (
        "stop = threading.Event(); thread = threading.Thread(target=stop.wait, daemon=True); thread.start()",
        "thread.join()",
        "stop.set(); thread.join()",
    ),
    "executor": ("executor = keep(ThreadPoolExecutor()); executor.submit(int)", "executor.shutdown()", None),
    "process": (
        "process = subprocess.Popen(['sleep', '60'])",
        "process.terminate()",
        "process.terminate(); process.wait()",
    ),
    "pool": (
        "pool = keep(multiprocessing.Pool(1))",
        "pool.terminate()",
        "pool.terminate(); pool.join()",
    ),
    "manager": (
        "manager = keep(multiprocessing.Manager())",
        "manager.shutdown()",
        None,
    ),
    "shm": ("block = SharedMemory(create=True, size=1)", "block.unlink()", "block.close(); block.unlink()"),
    "exit": ("callback = atexit.register(lambda: 1 / 0)", "atexit.unregister()", "atexit.unregister(callback)"),
}
WITH_TORCH = {
    "dataloader": ("keep(iter(DataLoader(range(9), num_workers=1)))", "run it to its end", "list(KEPT[-1])"),
    "distributed": (
        "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)",
        "torch.distributed.destroy_process_group()",
        None,
    ),
    "state": (
        "previous = torch.get_default_dtype(); torch.set_default_dtype(torch.double)",
        "torch.set_default_dtype(previous)",
        None,
    ),
    "checkpoint": ("writer = keep(torch._C.PyTorchFileWriter('model.pt'))", "writer.write_end_of_file()", None),
    "teardown": ("drains = Drains()", "close()", "drains.close()"),
}


@pytest.mark.linux
@pytest.mark.parametrize(
    ("prelude", "cases"),
    [(PRELUDE, WITHOUT_TORCH), pytest.param(PRELUDE + TORCH, WITH_TORCH, marks=pytest.mark.torch)],
    ids=["plain", "torch"],
)
@pytest.mark.parametrize("remedy", ["fix", "accept"])
def test_following_the_message_turns_the_run_green(suite, prelude, cases, remedy):
    suite.setenv("GLOO_SOCKET_IFNAME", "lo")
    leaky = {name: f"def test_{name}():\n    {leak}\n" for name, (leak, _, _) in cases.items()}
    red = suite.write(prelude + "".join(leaky.values())).guarded("--torchguard-strict")
    assert red.junit("failure") == sorted(f"test_{name}" for name in cases)

    mended = ""
    for name, (_, words, line) in cases.items():
        message = red.failure_of(f"test_{name}")
        assert words in " ".join(message.partition("  fix  ")[2].split())
        if remedy == "fix":
            mended += f"{leaky[name]}    {line or words}\n"
        else:
            mended += re.search(r"or accept +(.*)", message)[1] + "\n" + leaky[name]
    green = suite.write(prelude + mended).guarded("--torchguard-strict")
    assert green.status == 0
    assert len(green.findings) == (0 if remedy == "fix" else len(cases))


def test_the_fix_begins_with_what_holds_the_leak(suite):
    suite.write("""
        import gc, multiprocessing
        gc.disable()

        def test_cycle():
            cycle = [multiprocessing.Pool(1)]
            cycle.append(cycle)

        class TestSelf:
            def test_attribute(self):
                self.pool = multiprocessing.Pool(1)

        class TestMended(TestSelf):
            def teardown_method(self):
                del self.pool
    """)
    found = suite.guarded().findings
    assert {finding["owner"]["name"].partition("::")[2]: finding["fix"].split(". ")[0] for finding in found} == {
        "test_cycle": "Break the cycle, or let go of it by hand",
        "TestSelf::test_attribute": "Delete the attribute in teardown_method",
    }
