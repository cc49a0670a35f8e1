"""Reading which memory a tensor or a storage holds, without running any of the user's code. See `handles.py`."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

#: Stands for whatever an autograd graph has saved. No walk can see into one, so it matches any new device memory.
GRAPH = ("autograd graph",)


def tensor_readers() -> list[tuple[type, Callable[[Any], Iterator[Hashable]]]]:
    """Each of torch's types that holds memory, with its reader. None before torch is imported."""
    native = getattr(sys.modules.get("torch"), "_C", None)
    return [] if native is None else [(native._TensorBase, _tensor), (native.StorageBase, _storage)]


def _storage(storage: Any) -> Iterator[Hashable]:
    base = sys.modules["torch"]._C.StorageBase
    yield "storage", base._cdata.__get__(storage)
    with contextlib.suppress(RuntimeError):
        yield "address", base.data_ptr(storage)
    if (device := base.device.__get__(storage)).type == "cuda":
        yield "device", device.index


def _tensor(tensor: Any) -> Iterator[Hashable]:
    native = sys.modules["torch"]._C
    base = native._TensorBase
    found: list[Hashable] = []
    # Sparse, meta and fake tensors have no storage to ask.
    with native.DisableTorchFunction(), contextlib.suppress(RuntimeError, NotImplementedError):
        leaf = base.is_leaf.__get__(tensor)
        if not leaf:
            found.append(GRAPH)
        for part in tensor, base.grad.__get__(tensor) if leaf else None:
            if part is not None and not base.is_meta.__get__(part):
                found += _storage(base.untyped_storage(part))
    yield from found


def addresses_of_tensors(heap: list[object]) -> set[int]:
    """Where the data of each tensor and storage among these objects begins."""
    found: set[int] = set()
    for base, read in tensor_readers():
        for item in heap:
            if type.__subclasscheck__(base, type(item)):
                found.update(h[1] for h in read(item) if isinstance(h, tuple) and h[0] == "address")
    return found
