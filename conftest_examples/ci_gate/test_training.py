LOGS = []


def test_old_leak(tmp_path):
    LOGS.append(open(tmp_path / "train.log", "w"))
    assert LOGS[-1].writable()


def test_clean(tmp_path):
    with open(tmp_path / "train.log", "w") as log:
        assert log.writable()
