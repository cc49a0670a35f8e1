import io
import os

import pytest

LOGS = []
STORES = []


def open_store(folder):
    return open(folder / "store.bin", "wb") if os.environ.get("STORAGE") == "disk" else io.BytesIO()


def test_store_is_writable(tmp_path):
    STORES.append(open_store(tmp_path))
    assert STORES[-1].writable()


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_log_is_writable(tmp_path, split):
    LOGS.append(open(tmp_path / f"{split}.log", "w"))
    assert LOGS[-1].writable()
