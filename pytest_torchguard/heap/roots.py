"""Where a search for a holder starts: the globals of modules, and the local variables of other threads."""

import contextvars
import gc
import inspect
import signal
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import attributes, class_attributes, is_a, name_of
from pytest_torchguard.heap.tensors import instances, tensor_readers
from pytest_torchguard.heap.walk import Walk, may_hold_something
from pytest_torchguard.model import grouped
from pytest_torchguard.system.source_files import CodeOrigin, RawFrame, SourceFiles
from pytest_torchguard.system.unmocked import unmocked

#: The modules of torch and of the standard library that keep objects for their callers, such as global hooks.
_REGISTRIES = ("torch", "torch.nn.modules.module", "torch.optim.optimizer", "torch.library", "logging", "weakref")


class Root(NamedTuple):
    #: The module whose global it is. Empty for anything else, such as a thread's local variable.
    module: str
    variable: str
    value: object
    #: For a local variable: which thread and function has it.
    place: str = ""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.variable}" if self.module else ": ".join(filter(None, (self.place, self.variable)))


def walk_from(roots: list[Root], wanted: Collection[Hashable]) -> Walk:
    return Walk(wanted, {root.module for root in roots}.__contains__)


def _globals(sources: SourceFiles, wanted: Callable[[str, CodeOrigin], bool]) -> list[Root]:
    roots = []
    for name, module in list(sys.modules.items()):
        members = vars(module) if type(module) is ModuleType else attributes(module)
        file = members.get("__file__")
        # The code that inductor writes lies outside torch's folder, but is imported under torch's name.
        if type(file) is str and wanted(name, sources.code_origin(file)) and not name.startswith("torch._inductor."):
            roots += [
                Root(name, variable, value)
                for variable, value in list(members.items())
                if may_hold_something(value)
                if type(variable) is str and not variable.startswith(("__", "@"))
            ]
    return roots


def user_globals(sources: SourceFiles) -> list[Root]:
    return _globals(sources, lambda name, code_origin: code_origin is CodeOrigin.USER)


def globals_of_libraries_in(stack: Iterable[RawFrame], sources: SourceFiles) -> list[Root]:
    files = [sources.short(file) for file, _, _ in stack if "-packages" in file]
    packages = {file.removeprefix("site-packages/").partition("/")[0].removesuffix(".py") for file in files}
    return _globals(
        sources, lambda name, code_origin: code_origin is CodeOrigin.LIBRARY and name.partition(".")[0] in packages
    )


def registries(sources: SourceFiles) -> list[Root]:
    return _globals(sources, lambda name, code_origin: name in _REGISTRIES)


def library_globals(sources: SourceFiles) -> list[Root]:
    return _globals(sources, lambda name, code_origin: code_origin is CodeOrigin.LIBRARY)


def globals_of_all_others(sources: SourceFiles) -> list[Root]:
    """Those of every module but the user's and ours. In place of each class, it gives the class's own attributes."""
    found = []
    for root in _globals(sources, lambda name, code_origin: code_origin in (CodeOrigin.LIBRARY, CodeOrigin.PLATFORM)):
        if not is_a(root.value, type):
            found.append(root)
            continue
        members = class_attributes(root.value)  # type: ignore[arg-type]
        if type(module := members.get("__module__")) is str and module == root.module:
            held = ((name, value) for name, value in list(members.items()) if may_hold_something(value))
            found += [Root(root.module, f"{root.variable}.{name}", value) for name, value in held]
    return found


def instances_by_class(sources: SourceFiles) -> list[list[Root]]:
    """All tensors, and the instances of the user's classes. Some have no path from any global."""
    heap = gc.get_objects()
    classes: list[Any] = [root for root in user_globals(sources) if is_a(root.value, type)]
    own = [root.value for root in classes if class_attributes(root.value).get("__module__") == root.module]
    objects = instances(heap, *own, *(cls for cls, _ in tensor_readers()))
    found = (Root("", name_of(type(item)), item, "native code, such as atexit's list") for item in objects)
    return list(grouped(found, lambda root: root.variable).values())


def torch_globals(sources: SourceFiles) -> list[Root]:
    # torch.distributed's registries hold every process group, which tells the user nothing.
    return _globals(sources, lambda name, _: name.split(".")[0] == "torch" and not name.startswith("torch.distributed"))


def thread_locals(sources: SourceFiles) -> list[Root]:
    """Those of the other threads."""
    frames = sys._current_frames()
    del frames[unmocked.get_ident()]
    roots = []
    for thread in unmocked.threads():
        for frame in frames_from(frames.get(thread.ident or 0)):
            code = frame.f_code
            if sources.code_origin(code.co_filename) in (CodeOrigin.USER, CodeOrigin.LIBRARY) or code.co_name == "run":
                roots += _locals(frame, f"thread {thread.name!r}, in {code.co_name}()")
    return roots


def own_locals(sources: SourceFiles) -> list[Root]:
    """Those of the user's functions that have called us, as a test does through `leak_guard`, and context variables."""
    roots = [Root("", "copy_context()", contextvars.copy_context(), "contextvars")]
    for frame in frames_from(sys._getframe(1)):
        if sources.code_origin(frame.f_code.co_filename) is CodeOrigin.USER:
            roots += _locals(frame, f"in {frame.f_code.co_name}()")
    return roots


def signal_handlers() -> list[Root]:
    # On Windows, `Signals` also has console events, which can have no handler.
    handlers = ((number.name, signal.getsignal(number)) for number in signal.Signals if "SIG" in number.name)
    return [Root("", f"signal.getsignal(signal.{name})", handler) for name, handler in handlers if callable(handler)]


def _locals(frame: FrameType, place: str) -> list[Root]:
    return [Root("", variable, value, place) for variable, value in locals_of(frame).items()]


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, object]:
    """A copy of a running function's local variables."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 the frame keeps that dict, which would keep alive what the function drops later.
    only_the_frame_has_it = type(variables) is dict and sys.getrefcount(variables) == 3
    if only_the_frame_has_it and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        variables.clear()
    return copy
