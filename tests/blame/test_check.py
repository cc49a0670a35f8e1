"""The engine alone, with no pytest run around it, and a kind of its own that patches nothing."""

import weakref
from dataclasses import replace

import pytest

from pytest_torchguard.blame import holders, ownership
from pytest_torchguard.blame.growth import check_growth
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.blame.options import CheckOptions, RunnerReferences
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Owner
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.tracking.context import TrackingOptions
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Description, PartType, Tracked

TEST, OTHER, FIXTURE = Owner("test", "a"), Owner("test", "b"), Owner("fixture", "f")
OPTIONS = CheckOptions(grace=0)
KEPT = []


class Lease:
    """The resource. It lasts until it is released or dropped."""

    tracker = None

    def __init__(self, name="lease"):
        self.name, self.released = name, False
        Lease.tracker.new.append(LiveLease(self, Lease.tracker.context.creation()))


class LiveLease(Tracked):
    kind, rank = "lease", PartType.DESCRIPTOR

    def __init__(self, lease, creation):
        self.ref, self.name, self.creation = weakref.ref(lease), lease.name, creation

    def alive(self):
        return not getattr(self.ref(), "released", True)

    def describe(self):
        return Description(self.name, "lease", "lease", "still held", self.name)

    def handles(self):
        return [id(self.ref())]


class Leases(Tracker):
    def __init__(self, context):
        super().__init__(context)
        self.new, Lease.tracker = [], self

    def poll(self):
        new, self.new = self.new, []
        return new


@pytest.fixture
def monitor(monkeypatch, pytestconfig):
    options = TrackingOptions(str(pytestconfig.rootpath), kinds_off=set(KINDS))
    monkeypatch.setitem(KINDS, "lease", Kind("lease", Leases, advice={"lease": "Release it."}))
    monitor = Monitor(options, Faults())
    yield monitor
    monitor.stop()
    KEPT.clear()


def test_leak_has_its_owner_holder_and_fix(monitor):
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
    (finding,) = monitor.check(scope, OPTIONS)
    assert (finding.owner, finding.severity, finding.summary) == (TEST, "fail", "1 lease is still held (lease)")
    assert (finding.holder, finding.fix) == (f"{__name__}.KEPT[0]", "Release it.")
    assert finding.stack[1].function == "test_leak_has_its_owner_holder_and_fix"
    assert monitor.check(scope, OPTIONS) == []


def test_released_dropped_and_garbage_are_no_leaks(monitor):
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
        KEPT[0].released = True
        Lease()
        cycle = [Lease()]
        cycle.append(cycle)
        del cycle
    assert monitor.check(scope, OPTIONS) == []


def test_nested_owners_each_get_their_own(monitor):
    with monitor.scope(TEST) as outer:
        with monitor.scope(OTHER) as inner:
            KEPT.append(Lease("inner"))
        KEPT.append(Lease("outer"))
    assert [monitor.check(scope, OPTIONS)[0].names for scope in (outer, inner)] == [["outer"], ["inner"]]


def test_what_a_fixture_holds_becomes_its_own(monitor):
    with monitor.scope(FIXTURE) as fixture:
        fixture.roots = lambda: [KEPT]
    monitor.add_fixture(fixture)
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
    assert monitor.check(scope, OPTIONS) == []
    monitor.remove_fixture(fixture)
    assert [finding.owner for finding in monitor.check(fixture, OPTIONS)] == [FIXTURE]


def not_checked(monitor, scope):
    (finding,) = monitor.check(scope, OPTIONS)
    return dict(finding.details).get("not checked")


def test_search_of_a_fixture_says_when_it_gave_up(monitor, monkeypatch):
    monkeypatch.setattr(ownership, "MOST_STEPS", 2)
    with monitor.scope(FIXTURE) as fixture:
        fixture.roots = lambda: [[[KEPT]]]
    monitor.add_fixture(fixture)
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
    assert "whether fixture f holds it: the search stops after 2 objects" in not_checked(monitor, scope)


@pytest.mark.parametrize(
    ("limit", "question"), [("_MOST_STEPS", "what keeps it"), ("_MORE_STEPS", "what else keeps it")]
)
def test_search_for_holders_says_when_it_gave_up(monitor, monkeypatch, limit, question):
    monkeypatch.setattr(holders, limit, 1)
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
    assert not_checked(monitor, scope).startswith(f"{question}: the search stops after 1 ")


@pytest.mark.parametrize("may_end", [True, False])
def test_wait_says_when_more_time_might_have_helped(monitor, monkeypatch, may_end):
    monkeypatch.setattr(LiveLease, "may_end", lambda self, threads_at_work: may_end)
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
    assert ("whether it ends later: torchguard_grace is 0 s" in (not_checked(monitor, scope) or "")) == may_end


class HoldsKept(RunnerReferences):
    def droppable(self):
        return [KEPT]

    def drop(self):
        KEPT.clear()


def test_early_check_keeps_a_leak_that_others_end_but_not_what_the_runner_holds(monitor):
    options = replace(OPTIONS, runner=HoldsKept())
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease("argument"))
        leaked = Lease("leaked")
    monitor.check_early(scope, options)
    leaked.released = True
    assert [finding.names for finding in monitor.check(scope, options)] == [["leaked"]]


def test_preview_reports_nothing_for_good(monitor):
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
        monitor.poll()
        assert len(monitor.preview(monitor.tracked_by(TEST), OPTIONS)) == 1
    assert len(monitor.check(scope, OPTIONS)) == 1


@pytest.mark.parametrize(("most_kept", "findings"), [(2, 0), (100, 1)])
def test_growth(monitor, most_kept, findings):
    def step():
        KEPT[:] = [*KEPT, Lease()][-most_kept:]

    with monitor.scope(TEST):
        assert len(check_growth(monitor, step, 3, 5, OPTIONS)) == findings


def test_fault_switches_its_kind_off_and_keeps_the_traceback(monitor, monkeypatch):
    monkeypatch.setattr(LiveLease, "describe", lambda self: 1 / 0)
    with monitor.scope(TEST) as scope:
        KEPT.append(Lease())
    assert monitor.check(scope, OPTIONS) == []
    assert list(monitor.context.faults) == ["lease"]
    assert "in <lambda>" in monitor.context.faults["lease"].traceback
