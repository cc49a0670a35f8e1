"""What keeps a leak alive: the shortest path to it from a global or a thread."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import NamedTuple

from pytest_torchguard.blame.bundles import Bundle
from pytest_torchguard.blame.heap import Walk, is_a, reached
from pytest_torchguard.blame.spelling import spell
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Rank
from pytest_torchguard.trackers.handles import attributes

_SECONDS = 1.0
# A longer search would cost more than the collection that it may save.
_QUICK_SEARCH = 10_000
# Handles that are reason enough to spare a test, but too vague to print as a fact.
_VAGUE = ("number", "name", "device", "autograd graph")


class Holder(NamedTuple):
    path: str
    #: Whose global the path starts from. None if it starts from a thread.
    author: CodeOrigin | None


_Root = tuple[Holder, object]


def _sure_handles(bundle: Bundle) -> set[Hashable]:
    return {handle for handle in bundle.handles() if not (isinstance(handle, tuple) and handle[0] in _VAGUE)}


def in_users_globals(bundles: list[Bundle], sources: SourceFiles) -> bool:
    """Whether a quick search finds each bundle in the user's globals: its object, or else all that it has."""
    wanted: set[Hashable] = set()
    for handles in map(_sure_handles, bundles):
        if not handles:
            return False
        wanted |= {handle for handle in handles if isinstance(handle, int)} or handles
    roots = (root for _, root in next(_root_groups(bundles[0], sources)))
    return reached(roots, wanted, _QUICK_SEARCH) == wanted


def find_holder(bundle: Bundle, sources: SourceFiles) -> Holder | None:
    wanted = _sure_handles(bundle)
    if not wanted:
        return None
    deadline = unmocked.monotonic() + _SECONDS
    walk = Walk(wanted, class_data=True)
    for roots in _root_groups(bundle, sources):
        labels = {id(root): holder for holder, root in reversed(roots)}
        for _, item in walk.matches((root for _, root in roots), 10**8, deadline - unmocked.monotonic()):
            chain = [item]
            while (parent := walk.parents[id(chain[-1])]) is not None:
                chain.append(parent)
            holder = labels[id(chain[-1])]
            return holder._replace(path=holder.path + spell(chain[::-1]))
        if unmocked.monotonic() > deadline:
            break
    return None


def _root_groups(bundle: Bundle, sources: SourceFiles) -> Iterator[list[_Root]]:
    """The likely places first, since torch alone has more globals than the time allows."""
    lead = bundle.lead
    involved = {sources.short(file).split("/")[1] for file, _, _ in lead.birth.stack if "-packages" in file}
    groups: tuple[list[tuple[str, CodeOrigin]], ...] = [], [], []
    for name, module in list(sys.modules.items()):
        file = attributes(module).get("__file__")
        if type(file) is not str:
            continue
        author, package = sources.code_origin(file), name.partition(".")[0]
        if author is CodeOrigin.USER:
            groups[0].append((name, author))
        elif name == "logging" or (author is CodeOrigin.LIBRARY and package in involved):
            groups[1].append((name, author))
        # torch.distributed's registries hold every group, which tells the user nothing.
        elif author is CodeOrigin.LIBRARY or (package == "torch" and not name.startswith("torch.distributed")):
            groups[2].append((name, author))
    yield list(_globals(groups[0]))
    if lead.rank is not Rank.THREAD:
        yield list(_thread_locals(sources))
    yield list(_globals(groups[1]))
    # A bare thread or process needs nothing to keep it alive, so the long search would mostly be in vain.
    if lead.rank not in (Rank.THREAD, Rank.PROCESS) or (bundle.whole and bundle.whole.running()):
        yield list(_globals(groups[2]))


def _globals(modules: list[tuple[str, CodeOrigin]]) -> Iterator[_Root]:
    for module, author in modules:
        for name, value in list(attributes(sys.modules.get(module)).items()):
            if is_a(name, str) and not name.startswith(("__", "@")):
                yield Holder(f"{module}.{name}", author), value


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
