"""What keeps a leak alive: the shortest path to it from a global or a thread, written as an expression."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, GeneratorType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.heap import Walk, is_a
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.handles import attributes, class_attributes, is_handle
from pytest_torchguard.tracking.tracked import Rank

_SECONDS = 1.0
LRU_CACHE = type(functools.cache(len))
_SAFE_GETTERS = ("__traceback__", "__cause__", "__context__", "args", "tb_next", "__self__")
# Handles that are reason enough to spare a test, but too vague to print as a fact.
_VAGUE = ("number", "name", "device", "autograd graph")


class Step(NamedTuple):
    """One reference on a path."""

    text: str
    source: Any
    target: object

    @property
    def name(self) -> str:
        """The variable or attribute that it follows, or "" if it follows something else."""
        name = self.text.rpartition(".")[2]
        return name if name.isidentifier() else ""


class Holder(NamedTuple):
    path: str
    #: Whose global the path starts from. None if it starts from a thread's local variable.
    global_of: CodeOrigin | None
    #: The function on the path whose `lru_cache` keeps the leak, if there is one.
    cache: str | None = None
    #: The path from the global's own name on. It keeps the leak alive, so don't store it.
    steps: tuple[Step, ...] = ()


_Modules = dict[str, CodeOrigin]
_Root = tuple[Holder, object]


def find_holder(group: Group, sources: SourceFiles) -> Holder | None:
    wanted = {handle for handle in group.handles() if not is_handle(handle, *_VAGUE)}
    if not wanted:
        return None
    deadline = unmocked.monotonic() + _SECONDS
    walk = Walk(wanted, class_data=True)
    for roots in _roots_by_likelihood(group, sources):
        labels = {id(root): holder for holder, root in reversed(roots)}
        for _, item in walk.matches((root for _, root in roots), 10**8, deadline - unmocked.monotonic()):
            chain = [item]
            while (parent := walk.parents[id(chain[-1])]) is not None:
                chain.append(parent)
            root = labels[id(chain[-1])]
            path, cache = reference_path(root.path, chain[::-1])
            start = Step(root.path.rpartition(".")[2], None, chain[-1])
            return Holder(path, root.global_of, cache, (start, *_follow(chain[::-1])) if root.global_of else ())
        if unmocked.monotonic() > deadline:
            break
    return None


def _roots_by_likelihood(group: Group, sources: SourceFiles) -> Iterator[list[_Root]]:
    """The likely places first, since torch alone has more globals than the time allows."""
    lead = group.lead
    on_the_stack = {sources.short(file).split("/")[1] for file, _, _ in lead.creation.stack if "-packages" in file}
    users: _Modules = {}
    involved: _Modules = {}
    others: _Modules = {}
    for name, module in list(sys.modules.items()):
        file = attributes(module).get("__file__")
        if type(file) is not str:
            continue
        code_origin, package = sources.code_origin(file), name.partition(".")[0]
        if code_origin is CodeOrigin.USER:
            users[name] = code_origin
        elif name == "logging" or (code_origin is CodeOrigin.LIBRARY and package in on_the_stack):
            involved[name] = code_origin
        # torch.distributed's registries hold every process group, which tells the user nothing.
        elif code_origin is CodeOrigin.LIBRARY or (package == "torch" and not name.startswith("torch.distributed")):
            others[name] = code_origin
    yield list(_globals(users))
    if lead.rank is not Rank.THREAD:
        yield list(_thread_locals(sources))
    yield list(_globals(involved))
    # A bare thread or process needs nothing to keep it alive, so the long search would mostly be in vain.
    if lead.rank not in (Rank.THREAD, Rank.PROCESS) or (group.composite and group.composite.running()):
        yield list(_globals(others))


def _globals(modules: _Modules) -> Iterator[_Root]:
    for module, code_origin in modules.items():
        for name, value in list(attributes(sys.modules.get(module)).items()):
            if is_a(name, str) and not name.startswith(("__", "@")):
                yield Holder(f"{module}.{name}", code_origin), value


def _thread_locals(sources: SourceFiles) -> Iterator[_Root]:
    frames = sys._current_frames()
    del frames[unmocked.get_ident()]
    for thread in unmocked.threads():
        frame: FrameType | None = frames.get(thread.ident or 0)
        while frame is not None:
            code = frame.f_code
            if sources.code_origin(code.co_filename) in (CodeOrigin.USER, CodeOrigin.LIBRARY) or code.co_name == "run":
                for name, value in list(frame.f_locals.items()):
                    yield Holder(f"thread {thread.name!r}, in {code.co_name}(): {name}", None), value
            frame = frame.f_back


def reference_path(root: str, chain: list[object]) -> tuple[str, str | None]:
    """The expression that leads along the chain, and the part of it that names an `lru_cache`, if there is one."""
    text, cache = root, None
    for step in _follow(chain):
        if type(step.source) is LRU_CACHE and not step.name:
            cache = cache or text
        text += step.text
    return text, cache


def _follow(chain: list[object]) -> Iterator[Step]:
    index = 0
    while index < len(chain) - 1:
        # The walk may have passed through a dict, tuple or cell that the user never names.
        ahead = {id(item): distance for distance, item in enumerate(chain[index + 1 : index + 4], 1)}
        steps = ((ahead[id(value)], step) for step, value in _steps(chain[index]) if id(value) in ahead)
        distance, step = max(steps, key=lambda found: found[0], default=(1, ""))
        if type(chain[index]) is LRU_CACHE and not step:
            step, distance = "(...)", 2 if type(chain[index + 1]) is dict and len(ahead) > 1 else 1
        step = step or f".<{type.__dict__['__name__'].__get__(type(chain[index + 1]))}>"
        yield Step(step, chain[index], chain[index + distance])
        index += distance


def _literal(key: object) -> str:
    if type(key) in (str, int, float, bool, bytes, type(None)):
        return repr(key)
    if type(key) is tuple:
        return f"({', '.join(map(_literal, key))}{',' if len(key) == 1 else ''})"
    return "..."


def _steps(item: Any) -> Iterator[tuple[str, object]]:
    """Each way to name something that this object refers to."""
    if is_a(item, type):
        yield from ((f".{name}", value) for name, value in list(class_attributes(item).items()))
        return
    if is_a(item, dict):
        yield from ((f"[{_literal(key)}]", value) for key, value in list(dict.items(item)))
    for sequence in list, tuple, collections.deque:
        if is_a(item, sequence):
            values = list(sequence.__iter__(item))
            yield from ((f"[{index}]", value) for index, value in enumerate(values))
    if type(item) is FunctionType:
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f".<closure>.{name}", cell.cell_contents
        yield ".__defaults__", item.__defaults__
    if type(item) is FrameType:
        yield from ((f".f_locals[{name!r}]", value) for name, value in list(item.f_locals.items()))
    if type(item) is GeneratorType:
        yield from ((f".<locals>.{name}", value) for name, value in inspect.getgeneratorlocals(item).items())
    yield from ((f".{name}", value) for name, value in list(attributes(item).items()) if type(name) is str)
    for base in type.__dict__["__mro__"].__get__(type(item)):
        for name, slot in class_attributes(base).items():
            if type(slot) is MemberDescriptorType or (type(slot) is GetSetDescriptorType and name in _SAFE_GETTERS):
                with contextlib.suppress(AttributeError):
                    yield f".{name}", slot.__get__(item)
