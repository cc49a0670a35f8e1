"""When to search for what the tests have kept, and what that has shown.

There are three searches, and each runs only if those before it leave more than the threshold unexplained:

    the project's globals, parameters and fixtures    once for each test function that has kept that much
    the garbage                                       a few times
    the globals of every other module                 once, at the end
"""

from collections.abc import Callable, Iterator, Sequence

from pytest_torchguard.heap import roots
from pytest_torchguard.heap.roots import Root
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.counting import Counting
from pytest_torchguard.memory.cycles import Cycles
from pytest_torchguard.memory.holders import Holders, Place
from pytest_torchguard.memory.mappings import Mapping
from pytest_torchguard.memory.shares import lasting
from pytest_torchguard.memory.totals import RUNNERS_PART, Gain
from pytest_torchguard.model import SESSION, function_key
from pytest_torchguard.tracking.context import FULL, YOUNG, TrackerContext

#: In mid-run, functions get searches of their own until this many objects have been visited.
_MOST_VISITED = 500_000
#: How many times larger the run's total must become before it is searched for again.
_NEXT_SEARCH = 4
_HOLD_NOTHING = frozenset(map(id, (int, float, bool, type(None))))


class Growth:
    def __init__(self, context: TrackerContext, of_runner: Callable[[], list[Place]], processes: int) -> None:
        """`of_runner` gives the places that only the test runner knows. It spreads the tests over `processes`."""
        self._context = context
        self._of_runner = of_runner
        self._processes = processes
        self._threshold = context.options.size_threshold
        self._next_total = max(1, self._threshold)
        self.counting = Counting(context)
        self._totals = self.counting.totals
        self.holders = Holders(self._totals, self.counting.mappings, self._threshold)
        self._cycles = Cycles(self.counting, context)
        #: Whether Python's automatic collections are on.
        self.collects_by_itself = True
        self._searched: set[str] = set()
        self._is_searched_in_full = False
        #: The most that the allocator has kept free, beyond what it had before the tests.
        self._most_free = 0
        self._last_seen = self.counting.last
        self._look()

    def after_test(self) -> bool:
        """Returns whether there has been a reading since the last test. Otherwise nothing can be due."""
        counting = self.counting
        counting.end_test()
        if counting.last is self._last_seen:
            return False
        free = counting.last.free - counting.first.free
        self._most_free = max(self._most_free, free)
        if free > self._threshold and self._context.options.cleanup:
            counting.trim()
        self._last_seen = counting.last
        return True

    def is_due(self, function: str) -> bool:
        return self._totals.left_of(None) > self._next_total or self._is_due_by_itself(function)

    def _is_due_by_itself(self, function: str) -> bool:
        is_large = self._totals.left_of(function) > self._threshold
        return is_large and function not in self._searched and self.holders.visited < _MOST_VISITED

    def search_after(self, function: str) -> None:
        """In mid-run, while it is still clear which tests have filled which holder, and the garbage is still there."""
        self._collect_young()
        if not self.is_due(function):
            return
        is_by_itself = self._is_due_by_itself(function)
        if is_by_itself:
            self._searched.add(function)
        else:
            self._next_total *= _NEXT_SEARCH
        self._look()
        is_left = self._totals.left_of(function) > self._threshold if is_by_itself else self._is_much_left_of(None)
        if is_left and self._cycles.may_search:
            self._cycles.search()
        while self._totals.left_of(None) > self._next_total:
            self._next_total *= _NEXT_SEARCH

    def search_in_full(self, gain: Gain | None = None) -> None:
        """For what this one owner has kept, or else all of them."""
        self._collect_young()
        if not self.has_kept_much(gain):
            return
        self._look()
        if self._is_much_left_of(gain):
            self._cycles.search()
        elif self._is_anything_left(gain) or (gain is None and self._cycles.have_grown):
            self._context.collect(FULL)
        if self._is_anything_left(gain):
            sources = self._context.sources
            others = [place._replace(sort="library") for place in _one_each(roots.globals_of_all_others(sources))]
            by_class = sorted(roots.instances_by_class(sources), key=len)  # a model before its tensors
            self._look([*others, *(Place(same[0].name, same, sort="instances") for same in by_class)])
            self._is_searched_in_full = True

    def has_kept_much(self, gain: Gain | None = None) -> bool:
        self.counting.count(exactly=True)
        if gain:
            return gain.size > self._threshold or any(self._mapped_by(gain))
        kept = sum(each.size - RUNNERS_PART for each in self._totals.gains.values() if each.can_leak)
        # What a search has found may have gone since.
        found = sum(holder.shares.total() for holder in self.holders.known.values() if not holder.is_meant)
        return (
            max(kept, found) > self._threshold / self._processes
            or self._cycles.have_grown
            or any(self._mapped_by(None))
        )

    def _mapped_by(self, gain: Gain | None) -> Iterator[Mapping]:
        return (each for each in self.counting.mappings.not_open() if gain is None or each.owner == gain.owner)

    def _is_much_left_of(self, gain: Gain | None) -> bool:
        return gain.unexplained > self._threshold if gain else self._totals.is_worth_a_long_search(self._threshold)

    def _is_anything_left(self, gain: Gain | None) -> bool:
        return self._is_much_left_of(gain) or any(each not in self.holders.mapped for each in self._mapped_by(gain))

    def _collect_young(self) -> None:
        """Python does that often by itself, so what it frees is no cause, unless the user has switched that off."""
        if self.collects_by_itself:
            self._context.collect(YOUNG)
        self.counting.count(exactly=True)

    def _look(self, others: Sequence[Place] = ()) -> None:
        self.counting.count(exactly=True)
        sources = self._context.sources
        found = [*roots.user_globals(sources), *roots.thread_locals(sources), *roots.own_locals(sources)]
        self.holders.look([*_one_each(found), *self._of_runner(), *others])
        self.counting.skip()

    def found(self) -> Iterator[Cause]:
        """The holders and cycles that the searches so far have named."""
        for holder in self.holders.known.values():
            if not holder.shares or holder.is_meant or holder.is_bounded(self._threshold):
                continue
            for function, sizes in lasting(self._totals, holder.shares, self._threshold).items():
                _, path, sorts = holder.added[function]
                yield Cause("held", holder.key, function, sizes, sorts, path.text, path.cache)
        for mapping in self._mapped_by(None):
            if mapping in self.holders.mapped:
                text, _, cache = self.holders.mapped[mapping]
                shares, names = {mapping.owner: mapping.end - mapping.start}, (mapping.path.removesuffix(" (deleted)"),)
                yield Cause("mapped", mapping.path, function_key(mapping.owner.name), shares, names, text, cache)
        yield from self._cycles.found()
        yield Cause("free", "", "", {SESSION: self._most_free}, ("allocator",))

    def not_found(self) -> Iterator[Cause]:
        """Nothing, unless `search_in_full` has looked everywhere for a holder."""
        if self._is_searched_in_full:
            from pytest_torchguard.memory.unheld import unheld

            yield from unheld(self._totals, list(self.holders.known.values()), self._threshold)


def _one_each(found: list[Root]) -> list[Place]:
    return [Place(root.name, [root]) for root in found if id(type(root.value)) not in _HOLD_NOTHING]
