import models


def test_learning_rate():
    assert models.DEFAULTS["training"]["lr"] < 1


def test_width():
    assert models.build().shape == (2, 8)
