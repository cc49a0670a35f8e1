import pytest

from pytest_torchguard.heap.walk import Walk, reached


class Sample:
    def __init__(self, value):
        self.value = value


def test_newest_item_of_a_long_list_is_found_at_once():
    kept = [[number] for number in range(10_000)]
    walk = Walk({id(kept[-1]), id(kept[0])})
    assert [item for _, item in walk.nearby([kept])] == [kept[-1]]
    assert len(walk.parents) < 1000
    assert [item for _, item in walk.in_large_containers()] == [kept[0]]


@pytest.mark.parametrize(
    "wrap", [lambda item: (item,), lambda item: {"a": [item]}, Sample], ids=["tuple", "dict", "object"]
)
@pytest.mark.parametrize(
    "container", [list, tuple, lambda items: dict(enumerate(items))], ids=["list", "tuple", "dict"]
)
def test_nothing_is_missed_in_a_large_container(container, wrap):
    wanted, absent = Sample(None), Sample(None)
    items = [wrap(str(number)) for number in range(5000)]
    items[2500], items[1500], items[500] = wrap(wanted), wrap(123_456_789), wrap("/data/shard")
    handles = {id(wanted), ("number", 123_456_789), ("name", "/data/shard")}
    assert reached([container(items)], {id(absent), *handles}) == handles


def test_mere_data_is_not_visited_item_by_item():
    walk, samples = Walk({id(Sample)}), [(f"{number}.jpg", number) for number in range(50_000)]
    assert list(walk.matches([samples])) == []
    assert len(walk.parents) < 1000


def test_cycles_in_a_large_container_end():
    items = [[] for _ in range(5000)]
    for item in items:
        item += item, item, items
    assert reached([items], {id(Sample)}) == set()
