"""Memory that only a full collection frees. Python runs those so rarely that it piles up."""

import collections
import contextlib
import gc
import sys
from collections.abc import Iterator
from types import FrameType

from pytest_torchguard.heap.handles import name_of, package_of
from pytest_torchguard.heap.paths import follow, reference_path
from pytest_torchguard.heap.sizes import SizeWalk
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.counting import Counting
from pytest_torchguard.memory.shares import lasting
from pytest_torchguard.memory.totals import Shares
from pytest_torchguard.tracking.context import FULL, TrackerContext

#: In mid-run.
_MOST_SEARCHES = 3


class Cycles:
    """It measures what each full collection of ours frees, also one for another kind's check."""

    def __init__(self, counting: Counting, context: TrackerContext) -> None:
        self._counting = counting
        self._context = context
        self._threshold = context.options.size_threshold
        self._named: dict[str, Shares] = collections.defaultdict(Shares)
        self._unnamed = Shares()
        self._searches = 0
        self._is_asked = False
        context.around_collections.append(self._around_collection)

    @property
    def may_search(self) -> bool:
        return self._searches < _MOST_SEARCHES

    @property
    def have_grown(self) -> bool:
        """Whether the functions that are known to leave cycles have left more since the last collection."""
        totals = self._counting.totals
        return any(totals.left_of(function) > self._threshold / 100 for function in totals.garbage)

    def search(self) -> None:
        self._is_asked = True
        self._context.collect(FULL)

    @contextlib.contextmanager
    def _around_collection(self) -> Iterator[None]:
        cycle = self._context.faults.attempt("memory", "", self._before)
        yield
        self._context.faults.attempt("memory", None, self._after, cycle)

    def _before(self) -> str:
        self._counting.count(exactly=True)
        is_asked, self._is_asked, running = self._is_asked, False, self._counting.running
        is_much = self._unnamed.total() + running.unexplained > self._threshold and running.owner.type == "test"
        if not (is_asked or (is_much and self.may_search)):
            return ""
        self._searches += 1
        return _largest_cycle()

    def _after(self, cycle: str) -> None:
        totals = self._counting.totals
        freed = totals.take_garbage(self._counting.skip())
        for gain, size in totals.give_back(freed, unexplained_only=True).items():
            # Every test leaves a little garbage, and any other growth of its function is no cycle's.
            if gain.owner.type == "test" and size > max(self._threshold / 1000, totals.unexplained[gain.function] / 10):
                self._unnamed[gain] += size
        if cycle:
            self._named[cycle].update(self._unnamed)
            totals.garbage |= dict.fromkeys((gain.function for gain in self._unnamed), self._named[cycle])
            self._unnamed.clear()

    def found(self) -> Iterator[Cause]:
        for cycle, shares in self._named.items():
            for function, sizes in lasting(self._counting.totals, shares, 0).items():
                yield Cause("cycle", cycle, function, sizes, ("cycle",), cycle)


def _largest_cycle() -> str:
    """As an expression, such as `Trainer.step.__self__`. It leaves the garbage for the next full collection to free."""
    flags, start = gc.get_debug(), len(gc.garbage)
    try:
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        unreachable = {id(each): each for each in gc.garbage[start:]}
    finally:
        gc.set_debug(flags)
        del gc.garbage[start:]
    sizes = SizeWalk(lambda module: False)
    # What else the collector knows is alive.
    largest = sizes.measure(unreachable.values(), enters=lambda item: not gc.is_tracked(item)).largest
    if largest is None:
        return ""
    cycle = _cycle_above(sizes.chain_to(largest)[0], unreachable)
    if not cycle:
        return ""
    first = min(range(len(cycle)), key=lambda index: _is_plain(cycle[index]))
    return reference_path(_name(cycle[first]), follow([*cycle[first:], *cycle[: first + 1]])).text


def _cycle_above(item: object, unreachable: dict[int, object]) -> list[object]:
    """A short one that leads to the item. Each of its objects refers to the next, and the last to the first."""
    referrers = collections.defaultdict(list)
    for key, each in unreachable.items():
        for inner in gc.get_referents(each):
            if id(inner) in unreachable:
                referrers[id(inner)].append(key)
    # Garbage always has a referrer, so the way back ends in a cycle.
    start, seen = id(item), set()
    while start not in seen and referrers[start]:
        seen.add(start)
        start = referrers[start][0]
    leads_to, queue = dict[int, int](), collections.deque([start])
    while queue and start not in leads_to:
        inner = queue.popleft()
        new = [key for key in referrers[inner] if key not in leads_to]
        leads_to |= dict.fromkeys(new, inner)
        queue += new
    cycle = [start] if start in leads_to else []
    while cycle and leads_to[cycle[-1]] != start:
        cycle.append(leads_to[cycle[-1]])
    return [unreachable[key] for key in cycle]


def _is_plain(item: object) -> bool:
    """Whether its class would tell the user little."""
    package = package_of(type(item))
    return type(item) is not FrameType and package in (*sys.stdlib_module_names, "_pytest")


def _name(item: object) -> str:
    if type(item) is FrameType:
        return f"<frame of {item.f_code.co_name}>"
    return name_of(type(item))
