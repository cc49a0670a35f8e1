def test_batch_count(loader):
    assert len(list(loader)) == 4


def test_total(loader):
    assert sum(int(batch.sum()) for batch in loader) == 120
