"""The engine alone, with no pytest run around it, and a kind of its own that patches nothing."""

import contextlib
import ctypes
import gc
import re
import signal
import weakref
from pathlib import Path

import pytest

from pytest_torchguard import blame, children
from pytest_torchguard.blame import holders
from pytest_torchguard.blame.check import check, check_early, preview
from pytest_torchguard.blame.cleanup import clean_up
from pytest_torchguard.blame.growth import check_growth
from pytest_torchguard.blame.options import CheckOptions, RunnerReferences
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Owner
from pytest_torchguard.policy.rules import Rule, RuleSet
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.tracking.context import TrackingOptions
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Description, OwnerScope, PartType, Tracked

TEST, OTHER, FIXTURE = Owner("test", "a"), Owner("test", "b"), Owner("fixture", "f")
OPTIONS = CheckOptions(RuleSet(""), grace=0)
KEPT, DATA = [], []


class LiveLease(Tracked):
    kind, part_type = "lease", PartType.DESCRIPTOR

    def __init__(self, lease, creation):
        self.ref, self.name, self.creation = weakref.ref(lease), lease.name, creation

    def alive(self):
        return not getattr(self.ref(), "released", True)

    def describe(self):
        return Description(self.name, "lease", "lease", "still held", self.name)

    def handles(self):
        return [id(self.ref())]


class LiveTicket(LiveLease):
    """A second kind. Each of a Tracked's methods is asked of it."""

    kind, part_type, least_total = "ticket", PartType.OBJECT, 1

    def claims(self, other):
        return False


class Lease:
    """The resource. It lasts until it is released or dropped."""

    context = None

    def __init__(self, name="lease", tracked=LiveLease):
        self.name, self.released = name, False
        Lease.context.add(tracked(self, Lease.context.creation()))


@pytest.fixture
def scopes(monkeypatch, pytestconfig):
    names = "lease", "ticket"
    with monkeypatch.context() as patch:
        patch.setattr(KINDS, "started_by", KINDS.started_by | dict.fromkeys(names, "sys"))
        for name in names:
            patch.setitem(KINDS.loaded, name, Kind(name, Tracker, advice={"lease": "Release it."}))
        scopes = Scopes(TrackingOptions(str(pytestconfig.rootpath), set(KINDS) - set(names)), Faults())
        patch.setattr(Lease, "context", scopes.context)
        yield scopes
        scopes.stop()
    KEPT.clear()
    DATA.clear()


def running(scopes, owner=TEST):
    return scopes.running(OwnerScope(owner, guarded=True))


def findings(scopes, scope, options=OPTIONS):
    return [each.finding for each in check(scopes, scope, options)]


def add_fixture(scopes, *roots):
    fixture = OwnerScope(FIXTURE, roots=lambda: list(roots))
    scopes.add_fixture(fixture)
    return fixture


def test_leak_has_its_owner_holder_and_fix(scopes):
    with running(scopes) as scope:
        KEPT.append(Lease())
    (finding,) = findings(scopes, scope)
    assert (finding.owner, finding.severity, finding.summary) == (TEST, "fail", "1 lease is still held (lease)")
    assert (finding.holder, finding.fix) == (f"{__name__}.KEPT[0]", "Release it.")
    assert finding.stack[1].function == "test_leak_has_its_owner_holder_and_fix"
    assert findings(scopes, scope) == []


def test_leak_is_described_once(scopes, monkeypatch):
    described, describe = [], LiveLease.describe
    monkeypatch.setattr(LiveLease, "describe", lambda self: described.append(self.name) or describe(self))
    with running(scopes) as scope:
        KEPT.append(Lease())
    assert (len(findings(scopes, scope)), described) == (1, ["lease"])


def test_leak_fails_though_no_holder_is_found(scopes):
    with running(scopes) as scope:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(Lease()))  # as native code would keep it
    assert [(finding.severity, finding.holder) for finding in findings(scopes, scope)] == [("fail", None)]


def test_released_dropped_and_garbage_are_no_leaks(scopes):
    with running(scopes) as scope:
        KEPT.append(Lease())
        KEPT[0].released = True
        Lease()
        cycle = [Lease()]
        cycle.append(cycle)
        del cycle
    assert findings(scopes, scope) == []


def test_nested_owners_each_get_their_own(scopes):
    with running(scopes) as outer:
        with running(scopes, OTHER) as inner:
            KEPT.append(Lease("inner"))
        KEPT.append(Lease("outer"))
    assert [findings(scopes, scope)[0].names for scope in (outer, inner)] == [["outer"], ["inner"]]


def test_what_a_fixture_holds_becomes_its_own(scopes):
    fixture = add_fixture(scopes, KEPT)
    with running(scopes) as scope:
        KEPT.append(Lease())
    assert findings(scopes, scope) == []
    scopes.fixtures.remove(fixture)
    assert [finding.owner for finding in findings(scopes, fixture)] == [FIXTURE]


def samples():
    return [(f"{number}.jpg", number % 1000) for number in range(700_000)]


@pytest.mark.parametrize("place", [0, 350_000, 700_000], ids=["first", "middle", "last"])
def test_fixture_owns_what_it_holds_among_any_amount_of_data(scopes, place):
    data = samples()
    data.insert(place, box := {})
    add_fixture(scopes, data)
    with running(scopes) as scope:
        box["lease"] = Lease()
    assert findings(scopes, scope) == []


def test_holder_is_found_among_any_amount_of_data(scopes):
    DATA.extend([box := {}, *samples()])
    with running(scopes) as scope:
        box["lease"] = Lease()
    del box
    assert [finding.holder for finding in findings(scopes, scope)] == [f"{__name__}.DATA[0]['lease']"]


def not_checked(scopes, scope):
    (finding,) = findings(scopes, scope)
    return dict(finding.details).get("not checked", "")


@pytest.mark.parametrize("size", [0, 2 * holders.MORE_STEPS])
def test_search_for_further_holders_says_when_it_gave_up(scopes, size):
    DATA.extend([number] for number in range(size))
    with running(scopes) as scope:
        KEPT.append(Lease())
    assert not_checked(scopes, scope).startswith("what else keeps it: the search stops after 20,000 ") == bool(size)


@pytest.mark.parametrize("may_end", [True, False])
def test_wait_says_when_more_time_might_have_helped(scopes, monkeypatch, may_end):
    monkeypatch.setattr(LiveLease, "may_end", lambda self, threads_at_work: may_end)
    with running(scopes) as scope:
        KEPT.append(Lease())
    assert ("whether it ends later: torchguard_grace is 0 s" in not_checked(scopes, scope)) == may_end


@contextlib.contextmanager
def collections():
    generations = []
    gc.callbacks.append(lambda phase, info: phase == "start" and generations.append(info["generation"]))
    try:
        yield generations
    finally:
        gc.callbacks.pop()


def test_what_a_rule_allows_costs_no_wait_and_no_collection(scopes, monkeypatch):
    monkeypatch.setattr(LiveLease, "may_end", lambda self, threads_at_work: True)
    with running(scopes) as scope:
        KEPT.append(Lease())
    with scopes.context.check_under_way(), collections() as generations:
        (finding,) = findings(scopes, scope, CheckOptions(RuleSet("", allow=(Rule("lease"),)), grace=1000))
    assert (finding.severity, generations) == ("accepted", [])


def test_old_garbage_may_release_what_a_global_holds(scopes):
    class Session:
        def __del__(self):
            self.lease.released = True

    session = Session()
    session.cycle = session
    gc.collect()  # only a full collection frees it from now on
    with running(scopes) as scope:
        session.lease = Lease()
        KEPT.append(session.lease)
        del session
    assert findings(scopes, scope) == []


class HoldsKept(RunnerReferences):
    def droppable(self):
        return [KEPT]

    def drop(self):
        KEPT.clear()


def test_early_check_keeps_a_leak_that_others_end_but_not_what_the_runner_holds(scopes):
    options = OPTIONS._replace(runner=HoldsKept())
    with running(scopes) as scope:
        KEPT.append(Lease("argument"))
        leaked = Lease("leaked")
    early = check_early(scopes, scope, options)
    leaked.released = True
    assert [each.finding.names for each in check(scopes, scope, options, early)] == [["leaked"]]


def test_preview_reports_nothing_for_good(scopes):
    with running(scopes) as scope:
        KEPT.append(Lease())
        scopes.poll()
        assert len(preview(scopes, list(scope.tracked), OPTIONS)) == 1
    assert len(findings(scopes, scope)) == 1


@pytest.mark.parametrize(("most_kept", "count"), [(2, 0), (100, 1)])
def test_growth(scopes, most_kept, count):
    def step():
        KEPT[:] = [*KEPT, Lease()][-most_kept:]

    with running(scopes):
        assert len(check_growth(scopes, step, 3, 5, OPTIONS)) == count


@pytest.mark.parametrize("method", ["alive", "describe", "handles", "weight", "claims", "may_end"])
def test_fault_switches_off_only_its_kind_and_keeps_the_traceback(scopes, monkeypatch, method):
    monkeypatch.setattr(LiveTicket, method, lambda *args: 1 / 0)
    add_fixture(scopes, [])
    for _ in range(2):
        with running(scopes) as scope:
            KEPT.extend([Lease("ticket", LiveTicket), Lease()])
        assert [(each.kind, each.holder is None) for each in findings(scopes, scope)] == [("lease", False)]
    assert list(scopes.context.faults) == ["ticket"]
    assert "in <lambda>" in scopes.context.faults["ticket"].traceback


def interrupt_once(monkeypatch, method, error):
    """Have a signal's handler raise inside this method. The caller puts the old handler back."""
    original, due = getattr(LiveLease, method), [signal.SIGINT]

    def handler(number, frame):
        raise error

    def interrupted(*args):
        while due:
            signal.raise_signal(due.pop())
        return original(*args)

    signal.signal(signal.SIGINT, handler)
    monkeypatch.setattr(LiveLease, method, interrupted)
    return due


@pytest.fixture
def sigint():
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("error", [RuntimeError, TimeoutError, pytest.fail.Exception])
@pytest.mark.parametrize("method", ["alive", "describe", "handles", "may_end"])
def test_signal_handlers_error_is_no_fault_and_the_check_goes_on(scopes, monkeypatch, sigint, method, error):
    with running(scopes) as scope:
        KEPT.append(Lease())
    due = interrupt_once(monkeypatch, method, error)
    assert [finding.holder for finding in findings(scopes, scope)] == [f"{__name__}.KEPT[0]"]
    assert (due, scopes.context.faults) == ([], {})


def test_ctrl_c_ends_a_check(scopes, monkeypatch, sigint):
    with running(scopes) as scope:
        KEPT.append(Lease())
    interrupt_once(monkeypatch, "describe", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        check(scopes, scope, OPTIONS)


def test_signal_handlers_error_reaches_a_test_that_is_still_running(scopes, monkeypatch, sigint):
    with running(scopes) as scope:
        KEPT.append(Lease())
        interrupt_once(monkeypatch, "describe", TimeoutError)
        with pytest.raises(TimeoutError):
            check(scopes, scope, OPTIONS)
    assert len(findings(scopes, scope)) == 1


def test_the_engine_names_no_kind():
    files = [file for package in (blame, children) for file in Path(package.__file__).parent.rglob("*.py")]
    mention = re.compile(rf"""["']({"|".join(KINDS)})["']|pytest_torchguard\.kinds\.""")
    assert [(file.name, found[0]) for file in files for found in mention.finditer(file.read_text())] == []


def test_finding_is_unproven_if_a_rule_has_joined_a_note_to_it(scopes):
    class Doubtful(LiveLease):
        def describe(self):
            return super().describe()._replace(note_reason="it may be another's")

    with scopes.running(scope := OwnerScope(TEST, guarded=True)):
        leases = [Lease(tracked=each) for each in (LiveLease, Doubtful)]
    [reported] = check(scopes, scope, CheckOptions(RuleSet("", fail=(Rule("lease"),)), grace=0))
    [finding] = clean_up(scopes, scope, [reported])
    assert len(reported.parts) == len(leases)
    assert dict(finding.details)["not undone"] == "a rule makes it fail, but it is not proven to be a leak"
