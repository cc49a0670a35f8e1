"""Giving what is left its chance to go away: a wait and a garbage collection, while they can change the verdict."""

from dataclasses import replace

from pytest_torchguard.blame import garbage
from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.leaks import Leak, Verdict, describe
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.ownership import held_by
from pytest_torchguard.blame.proof import prove
from pytest_torchguard.blame.threads import Threads
from pytest_torchguard.blame.tracebacks import clear_stored_tracebacks
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Severity
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import FULL, YOUNG, TrackerContext, full_collections
from pytest_torchguard.tracking.tracked import OwnerScope, PartType, Tracked

# Wait this long before collecting: most stragglers, such as a finished loader's threads, go sooner than that takes.
_BRIEF_WAIT = 0.05


class Settling:
    """If a signal handler interrupts a check, `settle` is called again. This remembers what can't be done twice."""

    def __init__(self, scope: OwnerScope, options: CheckOptions, context: TrackerContext) -> None:
        self.scope = scope
        self.options = options
        self._context = context
        self._start = unmocked.monotonic()
        self._full_collections = full_collections()
        #: The leaks that the test's `self` held, by their objects.
        self._on_self: dict[object, Leak] = {}

    def settle(self, leaks: list[Leak]) -> list[Leak]:
        """Returns what is still there."""
        grace, context = self.options.grace, self._context
        self._drop_instance(leaks)
        leaks, _ = self._wait(leaks, min(_BRIEF_WAIT, grace))
        threads = _threads(leaks)
        before = prove(self._collect(leaks, again=False), self.scope, context)  # a note is not worth a wait
        leaks, may_end = self._wait(before, grace)
        # A thread that has ended may have left more garbage, even one that ended during the collection.
        if _size(leaks) < _size(before) or _threads(leaks) < threads:
            leaks, may_end = self._wait(prove(self._collect(leaks, again=True), self.scope, context), grace)
        late = "not checked", f"whether it ends later: torchguard_grace is {grace:g} s"
        return [
            replace(each, details=(*each.details, late)) if each.group.main_part in may_end else each for each in leaks
        ]

    @property
    def is_over(self) -> bool:
        return unmocked.monotonic() >= self._start + self.options.grace

    def _drop_instance(self, leaks: list[Leak]) -> None:
        on_self = held_by([self.options.runner.instance()], [leak.group for leak in leaks], self._context)
        self._on_self |= {_key(leak.group): leak for leak in leaks if leak.group in on_self}
        if on_self:
            with self._context.clock.timing():
                self.options.runner.drop_instance()

    def gone_with_self(self, left: list[Leak]) -> list[Leak]:
        """What went only because we dropped the test's `self`."""
        still_there = {part for leak in left for part in leak.group.parts}
        gone = [leak for leak in self._on_self.values() if still_there.isdisjoint(leak.group.parts)]
        return [_kept_on_self(leak, severity) for leak in gone if (severity := KINDS[leak.group.kind].kept_on_self)]

    def _remaining(self, leaks: list[Leak], *, anew: bool = False) -> list[Leak]:
        """What is left of them. Each is described again if a part of it has gone, or if `anew`."""
        left = []
        for leak in leaks:
            group = leak.group.remaining(self._context)
            if group is leak.group and not anew:
                left.append(leak)
            elif group:
                for now in describe([group], self.options.rules, self._context):
                    left.append(replace(now, held=leak.held, details=leak.details, judged=leak.judged, fix=leak.fix))
        return left

    def _wait(self, leaks: list[Leak], seconds: float) -> tuple[list[Leak], set[Tracked]]:
        """Wait while something may still go by itself. Also returns the parts that a longer wait might see go."""
        pause, waited, may_end = 0.0005, False, set[Tracked]()
        while leaks:
            # Ask this first: if the last busy thread ends in between, we still see all that it has closed.
            may_end = self._worth_waiting_for([leak for leak in leaks if leak.held is not False])
            leaks = self._remaining(leaks)
            if not (may_end and leaks and unmocked.monotonic() < self._start + seconds):
                break
            unmocked.sleep(pause)
            pause, waited = min(2 * pause, 0.02), True
        # A save may have become a broken file meanwhile. A process may have become a zombie even before the wait.
        anew = waited or any(leak.group.main_part.part_type is PartType.PROCESS for leak in leaks)
        return self._remaining(leaks, anew=True) if anew else leaks, may_end

    def _worth_waiting_for(self, leaks: list[Leak]) -> set[Tracked]:
        context = self._context
        threads, worth_it = Threads([leak.group for leak in leaks], self.scope, context), set[Tracked]()
        for leak in leaks:
            group, main = leak.group, leak.group.main_part
            if self._needs_closing(group) or (main.native and leak.held):
                may_end = threads.other_than_service_at_work
            else:
                parts = (part for part in group.parts if part.part_type is main.part_type)
                may_end = any(context.ask(part, False, part.may_end, threads.at_work) for part in parts)
            worth_it.update(group.parts if may_end else ())
        return worth_it

    def _needs_closing(self, group: Group) -> bool:
        """Whether it runs until it is told to stop. Its own threads will never do that, but another thread might."""
        runs_on = group.composite and group.composite.type.outlives_its_object
        return group.is_running(self._context) or bool(runs_on and group.main_part.part_type is PartType.THREAD)

    def _collect(self, leaks: list[Leak], *, again: bool) -> list[Leak]:
        """The young generations first: that takes about 1% of a full collection's time."""
        all_young = garbage.is_all_young(self.scope)
        if _holdable(leaks):
            leaks = self._collect_generation(leaks, YOUNG)
        groups, done = _holdable(leaks), full_collections() > self._full_collections and not again
        if not groups or (all_young and garbage.only_globals_hold(groups, self._context)):
            return leaks
        if not done:
            leaks = self._collect_generation(leaks, FULL)
        if clear_stored_tracebacks(_holdable(leaks), self.scope, self._context) and (leaks := self._remaining(leaks)):
            leaks = self._collect_generation(leaks, FULL)
        return leaks

    def _collect_generation(self, leaks: list[Leak], generation: int) -> list[Leak]:
        self._context.collect(generation)
        return self._remaining(leaks)


def _kept_on_self(leak: Leak, severity: Severity) -> Leak:
    return replace(
        leak,
        judged=Verdict(severity, "only pytest holds it" if severity == "warn" else ""),
        fix=f"Delete the attribute in teardown_method. {leak.advice}",
        holder="the test's `self`, which pytest keeps to the end of the run",
    )


def _key(group: Group) -> object:
    return group.composite or group.main_part


def _holdable(leaks: list[Leak]) -> list[Group]:
    return [leak.group for leak in leaks if leak.group.main_part.holdable]


def _size(leaks: list[Leak]) -> int:
    return sum(len(leak.group.parts) for leak in leaks)


def _threads(leaks: list[Leak]) -> int:
    return sum(leak.group.main_part.part_type is PartType.THREAD for leak in leaks)
