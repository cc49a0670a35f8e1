"""As in cleanup.py, each leaking test is followed by one that needs the leak undone."""

import multiprocessing
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

KEPT = {}


class StuckAfterTheFirst(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(60 * index)
        return index


def test_loader():
    KEPT["loader"] = DataLoader(range(4), num_workers=2, persistent_workers=True)
    assert len(list(KEPT["loader"])) == 4  # expect fail dataloader


def test_stuck_worker():
    KEPT["batches"] = iter(DataLoader(StuckAfterTheFirst(), num_workers=1, collate_fn=list))  # expect fail dataloader
    next(KEPT["batches"])


def test_workers_are_gone_and_the_loader_works():
    assert multiprocessing.active_children() == []
    assert len(list(KEPT.pop("loader"))) == 4


def start_group():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)  # expect fail distributed of test_group


def test_group():
    start_group()


def test_group_can_be_made_again():
    start_group()
    dist.destroy_process_group()


def test_settings():
    multiprocessing.set_start_method("spawn", force=True)  # expect warn state
    torch.set_default_dtype(torch.float64)  # expect warn state
    torch.set_default_device("meta")  # expect warn state
    torch.use_deterministic_algorithms(True)  # expect warn state without origin


def test_settings_are_back():
    assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float32, "cpu")
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch._C._len_torch_function_stack() == 0


def test_newer_precision_flags():
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this torch has only the older flags")
    torch.set_float32_matmul_precision("medium")  # expect warn state
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.backends.fp32_precision = "tf32"


def test_older_flags_can_be_read():
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)
    assert torch.get_float32_matmul_precision() == "highest"
