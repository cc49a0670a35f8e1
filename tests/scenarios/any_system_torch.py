"""These get the same verdicts on every system, whatever its default start method and sharing strategy."""

import torch
from torch.utils.data import DataLoader

KEPT = []


def test_whole_epoch():
    assert len(list(DataLoader(range(8), num_workers=1))) == 8


def test_iterator_kept():
    KEPT.append(iter(DataLoader(range(8), num_workers=1)))  # expect fail dataloader
    next(KEPT[-1])


def test_shared_tensor_kept():
    KEPT.append(torch.ones(8).share_memory_())  # expect fail shm


def test_shared_tensor_dropped():
    torch.ones(8).share_memory_()


def test_save_finished(tmp_path):
    torch.save(torch.ones(8), tmp_path / "model.pt")


def test_save_unfinished(tmp_path):
    KEPT.append(torch._C.PyTorchFileWriter(str(tmp_path / "model.pt")))  # expect fail checkpoint
