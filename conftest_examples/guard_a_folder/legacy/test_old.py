LOGS = []


def test_keeps_its_log(tmp_path):
    LOGS.append(open(tmp_path / "log", "w"))
    assert LOGS[0].writable()
