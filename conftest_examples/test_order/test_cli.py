import models


def test_defaults():
    assert models.build().ndim == 2


def test_small():
    settings = models.DEFAULTS.copy()  # fix: copy.deepcopy(models.DEFAULTS)
    settings["model"]["width"] = 3
    assert models.build(settings).shape == (2, 3)
