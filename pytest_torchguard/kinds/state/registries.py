"""What a test can add to torch for the whole process: hooks, and replacements of torch's own functions."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from pytest_torchguard.kinds.state.access import Access, KeyedState, Snapshot
from pytest_torchguard.kinds.state.values import identity
from pytest_torchguard.system.patching import unpatched
from pytest_torchguard.system.source_files import CodeOrigin

#: The modules and classes, below `torch`, whose functions are watched.
_NAMESPACES = (
    *("autograd", "cuda", "distributed", "hub", "jit", "multiprocessing", "nn", "nn.functional", "nn.init", "optim"),
    *("amp", "compiler", "cuda.amp", "fft", "linalg", "nn.parallel", "nn.utils", "optim.lr_scheduler", "special"),
    *("backends.cuda", "backends.mps", "utils.checkpoint", "utils.data"),
    *("Tensor", "nn.Module", "nn.Conv2d", "nn.Embedding", "nn.LayerNorm", "nn.Linear", "utils.data.DataLoader"),
    *("nn.parallel.DistributedDataParallel", "optim.Optimizer", "optim.Adam", "optim.AdamW", "optim.SGD"),
)


class Hooks(KeyedState):
    """The hooks in a module's dicts such as `_global_forward_hooks`. A key is the dict's name and the handle's id."""

    def start(self) -> None:
        names = [name for name in vars(self.module) if name.startswith("_global_") and name.endswith("_hooks")]
        self._registries: dict[str, dict[int, object]] = {name: getattr(self.module, name) for name in names}
        self._snapshot = Snapshot(self._entries())

    def _entries(self) -> dict[tuple[str, int], object]:
        registries = self._registries.items() if any(self._registries.values()) else ()
        return {(name, number): hook for name, hooks in registries for number, hook in list(hooks.items())}

    def touched(self) -> Iterable[tuple[Any, object]]:
        return self._snapshot.update(self._entries())

    def label(self, key: tuple[str, int]) -> str:
        return key[0].removeprefix("_global_").removesuffix("_hooks")

    def _forget_flags(self, number: int) -> None:
        """What else registering has set (pytorch torch/nn/modules/module.py)."""
        members = vars(self.module)
        for name in "_global_forward_hooks_always_called", "_global_forward_hooks_with_kwargs":
            members.get(name, {}).pop(number, None)
        # While this is set, torch refuses a backward hook of the other sort.
        if "_global_is_full_backward_hook" in members and not members["_global_backward_hooks"]:
            members["_global_is_full_backward_hook"] = None

    def access(self, key: tuple[str, int]) -> Access:
        hooks, number = self._registries[key[0]], key[1]

        def restore(hook: object) -> None:
            if hook is None:
                del hooks[number]
                self._forget_flags(number)
            else:
                hooks[number] = hook

        def wording(before: object, after: object) -> str:
            return f"{after} was registered and not removed" if after else f"{before} was removed and not put back"

        return Access(
            lambda: hooks.get(number), restore, lambda hook: None if hook is None else identity(hook), wording
        )


class Functions(KeyedState):
    """A key is the name of a module or class, and that of its attribute."""

    def start(self) -> None:
        self._owners = {"torch": self.module}
        for name in _NAMESPACES:
            if (owner := _look_up(self.module, name)) is not None:
                self._owners[f"torch.{name}"] = owner
        self._snapshots = {name: Snapshot(vars(owner)) for name, owner in self._owners.items()}

    def touched(self) -> Iterable[tuple[Any, object]]:
        for place, owner in self._owners.items():
            for name, previous in self._snapshots[place].update(vars(owner)):
                key = place, name
                previous = self._inherited(key) if previous is None else previous
                # What is new, or was never a function, replaces nothing.
                if callable(previous) or key in self.settings:
                    yield key, previous

    def _inherited(self, key: tuple[str, str]) -> object:
        """Most of Tensor's methods are those of its native base class."""
        owner = self._owners[key[0]]
        bases = owner.__mro__[1:] if isinstance(owner, type) else ()
        return next((vars(base)[key[1]] for base in bases if key[1] in vars(base)), None)

    def _read(self, key: tuple[str, str]) -> Any:
        value = vars(self._owners[key[0]]).get(key[1])
        return self._inherited(key) if value is None else value

    def label(self, key: tuple[str, str]) -> str:
        return ".".join(key).removeprefix("torch.")

    def is_first_use(self, key: tuple[str, str]) -> bool:
        """dynamo wraps some of torch's functions when it is first used."""
        if key == ("torch", "Storage"):  # it follows the default dtype
            return True
        function = self._read(key)
        if type(function) is not FunctionType or function.__closure__ is None:
            return False
        return self.context.sources.short(function.__code__.co_filename).startswith("site-packages/torch/")

    def access(self, key: tuple[str, str]) -> Access:
        def plain(value: Any) -> object:
            return None if value is None else identity(self._without_our_patches(value))

        def wording(before: object, after: object) -> str:
            return f"was {'deleted' if after is None else f'replaced by {after}'} and not put back"

        return Access(
            lambda: self._read(key), lambda value: setattr(self._owners[key[0]], key[1], value), plain, wording
        )

    def _without_our_patches(self, value: Any) -> object:
        value = unpatched(value)
        while type(value) is FunctionType and self._is_ours(value):
            value = unpatched(vars(value)["__wrapped__"])
        return value

    def _is_ours(self, function: FunctionType) -> bool:
        is_wrapper = "__wrapped__" in vars(function)
        return is_wrapper and self.context.sources.code_origin(function.__code__.co_filename) is CodeOrigin.PLUGIN


def _look_up(module: Any, path: str) -> Any:
    """Unlike getattr, this never sets off one of torch's lazy imports."""
    for name in path.split("."):
        module = None if module is None else vars(module).get(name)
    return module
