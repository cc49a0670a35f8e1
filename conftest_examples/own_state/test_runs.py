import os

import tracking


def test_train():
    os.environ["WORLD_SIZE"] = "2"
    tracking.set_active_run("train")


def test_evaluate():
    assert tracking.active_run() is None
    assert "WORLD_SIZE" not in os.environ
