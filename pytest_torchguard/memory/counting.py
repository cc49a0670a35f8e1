"""When to read the memory in use, and whose each change is."""

from pytest_torchguard.kinds.memory.meter import Meter
from pytest_torchguard.memory.mappings import Mappings
from pytest_torchguard.memory.totals import RUNNERS_PART, Gain, Totals
from pytest_torchguard.model import Owner
from pytest_torchguard.system.backend import Sizes
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope

#: Owners share a reading until this many times its cost has passed, or the process's size has changed by a `_STEP`.
_PAUSE, _STEP = 200, 1 << 20
_IMPORTS = Owner("collection", "imports")


class Counting:
    def __init__(self, context: TrackerContext) -> None:
        self.totals = Totals()
        self.mappings = Mappings(context.system)
        self.meter = context.shared(Meter)
        self.first = self.last = self.meter.read()
        self._system = context.system
        self.running = self.totals.of(_IMPORTS)
        #: For how long each owner has run since the last reading.
        self._waiting: dict[Gain, float] = {}
        #: None between two tests, when the last has been counted already.
        self._since: float | None = None
        self._due = 0.0
        self._sizes = self._sizes_read = self._system.sizes()

    def switched_to(self, scope: OwnerScope) -> None:
        gain = self.totals.of(_IMPORTS if scope.is_import else scope.owner, scope.code)
        if self._since is not None and gain is not self.running:
            self.count()
        # The cases of a function may add up to a lot, and none of that may pass for another function's.
        function = self.running.function
        if gain.function != function and self.totals.cases[function][1:2] and gain.owner.type == "test":
            self._read()
        self.running, self._since = gain, self._since or unmocked.monotonic()

    def end_test(self) -> None:
        self.count()
        self._since = None

    def end_tests(self) -> None:
        """What other plugins have taken since the last test, as for their reports, is not that test's."""
        self.switched_to(OwnerScope(Owner("collection", "the end")))
        self.count(exactly=True)

    def count(self, *, exactly: bool = False) -> None:
        """Bring the totals up to date, if that is due."""
        now, before, sizes, running = unmocked.monotonic(), self._sizes, self._system.sizes(), self.running
        self._waiting[running] = self._waiting.get(running, 1e-9) + now - (self._since or now)
        self._since, self._sizes = now, sizes
        if sizes != before:
            self.mappings.update(sizes.mapped, None if running.owner is _IMPORTS else running.owner)
            if _differ(sizes, self._sizes_read):
                exactly = True
                if _differ(sizes, before):  # in one step, so it is this owner's alone
                    self._waiting = {running: 1}
        if exactly or now >= self._due:
            self._read()

    def _read(self) -> None:
        if not self._waiting:
            return
        start, before, self.last = unmocked.monotonic(), self.last, self.meter.read()
        now = unmocked.monotonic()
        self._due, self._sizes_read = now + _PAUSE * (now - start), self._sizes
        waiting, self._waiting = self._waiting, {}
        if abs(self.last.in_use - before.in_use) < RUNNERS_PART * len(waiting):  # too little to be worth sharing out
            waiting = dict([waiting.popitem()])
        self.totals.charge(waiting, before, self.last)

    def skip(self) -> int:
        """What has changed since an exact count is our own doing, and is nobody's gain. Returns how much was freed."""
        before, self.last = self.last, self.meter.read()
        self._sizes = self._sizes_read = self._system.sizes()
        self.mappings.update(self._sizes.mapped, None)
        return before.in_use - self.last.in_use

    def trim(self) -> None:
        self.count(exactly=True)
        self.meter.trim()
        self.skip()


def _differ(first: Sizes, second: Sizes) -> bool:
    return abs(first.resident - second.resident) >= _STEP or abs(first.mapped - second.mapped) >= _STEP
