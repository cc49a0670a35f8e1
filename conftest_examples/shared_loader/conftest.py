import pytest
import torch
from torch.utils.data import DataLoader


@pytest.fixture(scope="session")
def loader():
    return DataLoader(torch.arange(16), batch_size=4, num_workers=2, persistent_workers=True)
