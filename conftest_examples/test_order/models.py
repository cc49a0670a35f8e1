import torch

DEFAULTS = {"model": {"width": 8}, "training": {"lr": 0.1}}


def build(settings=DEFAULTS):
    return torch.zeros(2, settings["model"]["width"])
