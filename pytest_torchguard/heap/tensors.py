"""Reading which memory a tensor holds, without running any of the user's code. See `handles.py`.

A tensor holds its own storage. It also holds things that the garbage collector is not told of: its gradient, its
autograd graph, and the dense tensors that a sparse one consists of. These are its hidden references.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import GetSetDescriptorType
from typing import Any

#: The sorts of handle that stand for a tensor's memory.
MEMORY = ("storage", "address")
#: Stands for whatever an autograd graph has saved, where torch is too old to show that. It matches any new memory.
GRAPH = ("autograd graph",)

#: Gives each hidden reference of an object, with the attribute that a user would follow to it, or else "".
HiddenReferences = Callable[[Any], list[tuple[str, object]]]

_COMPILER = ("torch._dynamo.", "torch._inductor.", "torch._functorch._aot_autograd.")
_ROWS, _COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": _ROWS,
    "torch.sparse_bsr": _ROWS,
    "torch.sparse_csc": _COLUMNS,
    "torch.sparse_bsc": _COLUMNS,
}


def _native() -> Any:
    return sys.modules.get("torch._C")  # not through `torch`, which a test may have replaced by a mock


def tensor_readers() -> list[tuple[type, Callable[[Any], Iterator[Hashable]]]]:
    """Each of torch's types that holds memory, with its reader. None before torch is imported."""
    native = _native()
    return [] if native is None else [(native._TensorBase, _tensor), (native.StorageBase, _storage)]


def _storage(storage: Any) -> Iterator[Hashable]:
    yield "storage", _native().StorageBase._cdata.__get__(storage)
    yield "address", address_of(storage)


def _tensor(tensor: Any) -> Iterator[Hashable]:
    native = _native()
    base = native._TensorBase
    found: list[Hashable] = []
    with native.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        if not native._has_storage(tensor):  # a sparse one
            return
        found += _storage(base.untyped_storage(tensor))
        if not (_shows_saved_tensors() or base.is_leaf.__get__(tensor)):
            found.append(GRAPH)
    yield from found


def host_data(item: Any) -> tuple[int, int, bool] | None:
    """For a tensor or a storage on the CPU: the address and the size of its data, and whether that is shared."""
    native = _native()
    with native.DisableTorchFunction(), contextlib.suppress(RuntimeError):  # a sparse tensor has no storage
        base, is_tensor = native.StorageBase, type.__subclasscheck__(native._TensorBase, type(item))
        storage = native._TensorBase.untyped_storage(item) if is_tensor else item
        if base.device.__get__(storage).type == "cpu" and (address := address_of(storage)):
            return address, base.nbytes(storage), base.is_shared(storage)
    return None


def _with_subclasses(*bases: type) -> set[int]:
    """The ids of these classes and their subclasses. Ids, because a metaclass may define `__hash__`."""
    return {*map(id, bases), *(each for base in bases for each in _with_subclasses(*type.__subclasses__(base)))}


def instances(objects: list[Any], *bases: type) -> Iterator[Any]:
    """It picks them out of millions without running Python code for any."""
    return itertools.compress(objects, map(_with_subclasses(*bases).__contains__, map(id, map(type, objects))))


def all_storages(heap: list[object]) -> list[Any]:
    """Each storage that one of these objects is, or holds as a tensor or a script module. Pass `gc.get_objects()`."""
    torch, native = sys.modules["torch"], _native()
    heap = list(instances(heap, native._TensorBase, native.StorageBase, torch.jit.ScriptModule))
    scripted = [object.__getattribute__(each, "__dict__").get("_c") for each in instances(heap, torch.jit.ScriptModule)]
    pending = [*instances(heap, native._TensorBase, native.StorageBase), *scripted]
    # Gradients, and what a graph has saved, have no Python object until they are asked for.
    found = {id(item): item for item in pending}
    while pending:
        read = hidden_references(type(item := pending.pop()))
        for _, other in read(item) if read else ():
            if id(other) not in found:
                found[id(other)] = other
                pending.append(other)
    objects = list(found.values())
    storages = list(instances(objects, native.StorageBase))
    with native.DisableTorchFunction():
        for tensor in instances(objects, native._TensorBase):
            with contextlib.suppress(RuntimeError):  # a sparse tensor has no storage of its own
                storages.append(native._TensorBase.untyped_storage(tensor))
    return list({storage._cdata: storage for storage in storages}.values())


def address_of(storage: Any) -> int:
    """0 if it has no data."""
    base = _native().StorageBase
    if base.device.__get__(storage).type != "meta":  # a fake tensor's storage warns when it is asked for its address
        with contextlib.suppress(RuntimeError):
            return int(base.data_ptr(storage))
    return 0


def is_part_of_compiler(cls: type, module: str) -> bool:
    """Whether objects of this class, from this module, lead to torch's compile caches. A compiled model does not."""
    return module.startswith(_COMPILER) and not type.__subclasscheck__(sys.modules["torch"].nn.Module, cls)


def hidden_references(cls: type) -> HiddenReferences | None:
    """How to read them from an object of this type. None if it has none."""
    if (native := _native()) is None:
        return None
    if type.__subclasscheck__(native._TensorBase, cls):
        return _in_tensor
    if cls is native.ScriptModule:
        return _in_script_module
    if cls is native._autograd.SavedTensor and _shows_saved_tensors():
        return _in_saved_tensor
    # Autograd's own nodes have no common base class. Those of a custom Function do.
    node_class = native._FunctionBase if type.__subclasscheck__(native._FunctionBase, cls) else cls
    getters = vars(node_class) if type(node_class) is type else {}
    if type(getters.get("next_functions")) is GetSetDescriptorType:
        return functools.partial(_in_graph_node, getters)
    return None


def _in_tensor(tensor: Any) -> list[tuple[str, object]]:
    native = _native()
    base = native._TensorBase
    found: list[tuple[str, object]] = []
    with native.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        if not native._has_storage(tensor):
            found += [("", part) for part in _sparse_parts(tensor)]
        found.append(("_base", base._base.__get__(tensor)))
        if base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor):  # any other warns about `grad`
            found.append(("grad", base.grad.__get__(tensor)))
        found.append(("grad_fn", base.grad_fn.__get__(tensor)))
    return found


def _sparse_parts(tensor: Any) -> list[object]:
    native = _native()
    base = native._TensorBase
    # These are operators, which a dispatch mode would see. On torch 2.0 the guard is no context manager.
    guard = native._DisableTorchDispatch()
    try:
        names = _SPARSE_PARTS.get(str(base.layout.__get__(tensor)), ())
        return [getattr(base, name)(base.detach(tensor)) for name in names]
    finally:
        del guard


def _in_script_module(module: Any) -> list[tuple[str, object]]:
    native = _native()
    tables = native.ParameterDict, native.BufferDict, native.ModuleDict
    return [("", value) for table in tables for _, value in table(module).items()]


def _in_graph_node(getters: Mapping[str, Any], node: object) -> list[tuple[str, object]]:
    found: list[object] = []
    for name, getter in getters.items():
        with contextlib.suppress(RuntimeError):  # backward() has freed it
            if name == "next_functions":
                found += [following for following, _ in getter.__get__(node)]
            elif name == "variable":
                found.append(getter.__get__(node))
            # Reading `_saved_*` would call the user's unpack hook, which under checkpointing runs the model again.
            elif name.startswith("_raw_saved_"):
                found.append(getter.__get__(node))
    return [("", each) for each in found]


def _in_saved_tensor(saved: Any) -> list[tuple[str, object]]:
    with contextlib.suppress(RuntimeError):  # its hooks are native
        return [("", saved.data), ("", saved.unpack_hook)]
    return []


def _shows_saved_tensors() -> bool:
    return hasattr(_native()._autograd.SavedTensor, "data")
