import pytest

from pytest_torchguard.heap.sizes import SizeWalk


def measured(*roots):
    return SizeWalk(lambda module: False).measure(roots)


def test_a_sample_stands_for_a_large_container():
    walk = SizeWalk(lambda module: False)
    rows = [{"data": bytes(1000) + str(n).encode()} for n in range(100_000)]
    assert walk.measure([rows]).sizes.total() == pytest.approx(100_000 * 1250, rel=0.1)
    assert walk.visited < 10_000


@pytest.mark.parametrize("make", [lambda shared: shared, lambda shared: [shared]], ids=["itself", "inside each"])
def test_what_the_items_of_a_sample_share_counts_once(make):
    shared = bytes(10**8)
    assert measured([make(shared) for _ in range(50_000)]).sizes.total() == pytest.approx(10**8, rel=0.1)


def test_the_largest_is_one_that_the_last_walk_did_not_find():
    kept = [bytes(10**7)]
    known, walk = measured(kept).large, SizeWalk(lambda module: False)
    kept.insert(0, bytes(10**6))
    assert list(map(id, walk.chain_to(walk.measure([kept], known).largest))) == [id(kept), id(kept[0])]


def test_no_code_of_the_users_runs():
    class Loud(bytearray):
        def __sizeof__(self):
            raise SystemExit

        def __getattribute__(self, name):
            raise SystemExit

    result = measured(Loud(10**6))
    assert (result.sizes.total(), result.opaque_count) == (pytest.approx(10**6, rel=0.01), 0)
