import torch
from torch.utils.data import DataLoader

STREAMS = {}


def make_loader():
    return DataLoader(torch.arange(64), batch_size=4, num_workers=2)


def test_whole_epoch():
    assert len(list(make_loader())) == 16


def test_peek_first_batch():
    STREAMS["train"] = iter(make_loader())
    assert next(STREAMS["train"]).tolist() == [0, 1, 2, 3]


def test_stops_early():
    assert len(next(iter(make_loader()))) == 4
