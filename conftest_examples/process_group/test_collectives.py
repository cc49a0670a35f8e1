import torch
import torch.distributed as dist


def test_all_reduce(world):
    value = torch.ones(2)
    dist.all_reduce(value, group=world)
    assert value.tolist() == [1, 1]


def test_subgroup(world):
    assert dist.new_group([0]).size() == 1
