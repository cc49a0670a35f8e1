"""The precision of float32 arithmetic. torch has an older and a newer set of flags for it, which act on each other."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from pytest_torchguard.kinds.state.access import Access

_MATMUL, _CUBLAS, _CUDNN = "float32_matmul_precision", "cuda.matmul.allow_tf32", "cudnn.allow_tf32"
_OLDER_DEFAULTS = {_MATMUL: "highest", _CUBLAS: False, _CUDNN: True}
#: The newer flags, with torch's own key for each. One that is "none" takes the value of the more general one.
_GENERAL = {
    "fp32_precision": ("generic", "all"),
    "cudnn.fp32_precision": ("cuda", "all"),
    "mkldnn.fp32_precision": ("mkldnn", "all"),
}
_SPECIFIC = {
    "cuda.matmul.fp32_precision": ("cuda", "matmul"),
    "cudnn.conv.fp32_precision": ("cuda", "conv"),
    "cudnn.rnn.fp32_precision": ("cuda", "rnn"),
    **{f"mkldnn.{op}.fp32_precision": ("mkldnn", op) for op in ("matmul", "conv", "rnn")},
}

#: An older flag is None if it can't be read.
Flags = dict[str, object]


def precision(torch: Any) -> Access:
    flags = _Precision(torch)
    return Access(flags.read, flags.restore, functools.cache(flags.plain), _wording)


class _Precision:
    def __init__(self, torch: Any) -> None:
        native = torch._C
        self._older = {
            _MATMUL: (native._get_float32_matmul_precision, native._set_float32_matmul_precision),
            _CUBLAS: (native._get_cublas_allow_tf32, native._set_cublas_allow_tf32),
            _CUDNN: (native._get_cudnn_allow_tf32, native._set_cudnn_allow_tf32),
        }
        self._get: Any = getattr(native, "_get_fp32_precision_getter", None)
        self._set: Any = getattr(native, "_set_fp32_precision_setter", None)
        self._newer = {**_GENERAL, **_SPECIFIC} if self._get else {}
        #: The older flags that are not read. torch 2.9.0 warns when they are used.
        self._unread = self._older if torch.__version__.startswith("2.9.0") else {}
        self._older = {} if self._unread else self._older

    def read(self) -> tuple[object, ...]:
        older = [_unless_mixed(get) for get, _ in self._older.values()]
        return *older, *itertools.starmap(self._get, self._newer.values())

    def _by_name(self, values: tuple[object, ...]) -> Flags:
        return dict(zip([*self._older, *self._newer], values, strict=True))

    def plain(self, values: tuple[object, ...]) -> Flags:
        # Putting "highest" back turns "none" into "ieee", which means the same.
        return self._by_name(tuple("ieee" if value == "none" else value for value in values))

    def restore(self, values: tuple[object, ...]) -> None:
        flags = self._by_name(values)
        # The older setters overwrite the specific flags, and the older getters depend on the general ones.
        self._restore_newer(flags, _GENERAL)
        for name, (get, put) in self._older.items():
            if _unless_mixed(get) != flags[name]:
                put(_OLDER_DEFAULTS[name] if flags[name] is None else flags[name])
        if self._unread:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for name, value in _implied(flags).items():
                    self._unread[name][1](value)
        self._restore_newer(flags, _SPECIFIC)

    def _restore_newer(self, flags: Flags, keys: dict[str, tuple[str, str]]) -> None:
        for name, key in keys.items() if self._newer else ():
            for value in "none", flags[name]:  # if it can, let it follow the more general flag again
                if self._get(*key) != flags[name]:
                    self._set(*key, value)


def _implied(flags: Flags) -> Flags:
    """The older flags that agree with these newer ones. Any others would make their getters raise."""
    cublas = flags["cuda.matmul.fp32_precision"] == "tf32"
    matmul = "highest" if not cublas else "medium" if flags["mkldnn.matmul.fp32_precision"] == "bf16" else "high"
    return {_MATMUL: matmul, _CUDNN: flags["cudnn.conv.fp32_precision"] == "tf32"}


def _unless_mixed(get: Callable[[], object]) -> object:
    try:
        return get()
    except RuntimeError:  # the newer flags are in use, and contradict this one
        return None


def _wording(before: Flags, after: Flags) -> str:
    """Name the flags in the spelling that was used, and leave out those that only followed."""
    changed = [name for name in before if before[name] != after[name]]
    older = [name for name in changed if name in _OLDER_DEFAULTS and None not in (before[name], after[name])]
    general = [name for name in changed if name in _GENERAL]
    shown = [*older, *general[:1]] or [name for name in changed if name in _SPECIFIC] or changed
    differences = ", ".join(f"{name} from {before[name]} to {after[name]}" for name in shown)
    return f"was changed ({differences}) and not put back"
