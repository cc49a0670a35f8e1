import pytest
import torch

from pytest_torchguard import torchguard


@torchguard(cpu_only=True)
def test_preprocessing_stays_off_the_gpu():
    assert torch.arange(4).float().mean() == 1.5


def test_training_step_keeps_no_memory(leak_guard):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    weight = torch.ones(8, device="cuda", requires_grad=True)
    losses = []

    def step():
        loss = (weight * 2).sum()
        loss.backward()
        losses.append(loss.item())  # `losses.append(loss)` would fail

    leak_guard.assert_steady(step)
