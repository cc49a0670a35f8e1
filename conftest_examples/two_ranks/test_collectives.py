import functools

import torch
import torch.distributed as dist


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return total.item()


def write_log(folder):
    # A log that stayed open, as in a global, would fail the test and name this line.
    with open(folder / f"rank{dist.get_rank()}.log", "w") as log:
        log.write("done")


def test_each_has_its_rank(ranks):
    assert ranks(dist.get_rank) == [0, 1]


def test_all_reduce(ranks):
    assert ranks(sum_of_ranks) == [1, 1]


def test_each_writes_a_log(ranks, tmp_path):
    ranks(functools.partial(write_log, tmp_path))
    assert len(list(tmp_path.iterdir())) == 2
