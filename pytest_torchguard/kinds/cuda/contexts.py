"""Which devices have a context, and who made it."""

import ctypes
import itertools
import os
from collections.abc import Iterator
from typing import Any

from pytest_torchguard.kinds.cuda.allocator import CudaEvent
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.explanations import Explanation, Failure
from pytest_torchguard.tracking.tracked import Creation, Description, OwnerScope, Tracked


class Context(CudaEvent):
    """Recorded for every owner, to explain a failed fork. It is a finding only under `cpu_only`."""

    def alive(self) -> bool:
        return self.creation.scope.cpu_only


class Contexts:
    def __init__(self, context: TrackerContext, torch: Any) -> None:
        self._context = context
        self._torch = torch
        self._driver: ctypes.CDLL | None = None
        #: The devices that are known to have a context.
        self.devices: list[int] = []
        #: Whether torch has used the driver. Until then the driver is asked only around `cpu_only` tests.
        self._used = False
        #: The first call since the last poll that may have made a context.
        self._call: Creation | None = None
        self._asked_at_switch = False
        # It makes a context without `_lazy_init`, which is all that is_initialized() shows (pytorch
        # torch/cuda/streams.py). So does `Tensor.pin_memory`, but subclasses know a method of Tensor by its identity.
        context.patches.after("cuda", torch.cuda.Stream, "__new__", self.note_use)
        context.on_switch.append(lambda scope: context.patches.notify("cuda", self._switched_to, scope))

    def note_use(self, *args: object, **kwargs: object) -> None:
        self._used = True
        if self._call is None and not self.devices:
            self._call = self._context.creation()

    def _switched_to(self, scope: OwnerScope) -> None:
        # A library such as CuPy makes contexts without torch. Those that exist by now are not this test's.
        if scope.cpu_only:
            self.devices += self._new_devices()
        self._asked_at_switch = scope.cpu_only

    def poll(self) -> list[Tracked]:
        scope = self._context.current
        if not (self._used or scope.cpu_only):
            return []
        call, self._call = self._call, None
        new = self._new_devices()
        self.devices += new
        if not (self._asked_at_switch or self._used):
            return []  # it became cpu_only while it ran, so the context may be older
        stack = call.stack if call and call.scope is scope else ()
        return [_context_on(device, Creation(scope, stack)) for device in new]

    def _new_devices(self) -> list[int]:
        new = []
        for device in itertools.count():
            if device in self.devices:
                continue
            active = self._has_context(device)
            if active is None:
                break
            if active:
                new.append(device)
        return new

    def _has_context(self, device: int) -> bool | None:
        """None if there is no such device, or the driver has not been started."""
        if self._driver is None and self._torch.version.cuda:
            self._driver = _loaded_driver()
        if self._driver is None:
            native = self._torch._C  # these two calls would start a cold driver
            exists = self._used and device < native._cuda_getDeviceCount()
            return bool(native._cuda_hasPrimaryContext(device)) if exists else None
        flags, active = ctypes.c_uint(), ctypes.c_int()
        failed = self._driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        return None if failed else bool(active.value)


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # nobody has loaded it, or this is Windows
        return None


def _context_on(device: int, creation: Creation) -> Context:
    summary = f"a CUDA context was created on cuda:{device} in a cpu_only test"
    return Context(creation, Description("context", "context", summary=summary))


def _explain_fork_after_cuda(failure: Failure) -> Iterator[str]:
    yield "A process that has started CUDA can't use it in a forked child. Use the spawn start method."
    for first in failure.past(Context)[-1:]:
        yield f"The CUDA context was made by {failure.owner_and_line(first)}."


FORK_AFTER_CUDA = Explanation(r"Cannot re-initialize CUDA in forked subprocess", _explain_fork_after_cuda)
