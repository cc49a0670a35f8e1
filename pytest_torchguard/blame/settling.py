"""Deciding what an owner has really left behind. Only suspicion pays for any of this."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType

from pytest_torchguard.blame.bundles import Bundle, bundle, held_by
from pytest_torchguard.blame.findings import Leak, describe, to_finding
from pytest_torchguard.blame.heap import are_young
from pytest_torchguard.blame.holders import find_holder, in_users_globals
from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.model import Finding, Frame, Owner
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.activity import background_activity
from pytest_torchguard.trackers.base import Rank, Suspect

# Most of what lags, such as a finished loader's feeder threads, is gone sooner than a collection takes.
_BRIEF_WAIT = 0.05
_ON_SELF = "the test's `self`, which pytest keeps to the end of the run"


class Leftovers:
    """What the test runner itself still holds. This base class holds nothing."""

    #: Whether the test ended with an exception, whose traceback keeps its locals until a collection.
    raised = False

    def drop(self) -> None:
        """Let go of fixture arguments, tracebacks and captured log records."""

    def permanent(self) -> list[object]:
        """What the runner can't let go of: parametrize values."""
        return []

    def instance(self) -> object:
        """The `self` of a plain test class."""

    def drop_instance(self) -> None:
        pass


@dataclass
class Terms:
    owner: Owner
    grace: float
    #: Applies rules and the baseline.
    decide: Callable[[Finding], Finding]
    leftovers: Leftovers
    #: False if there is neither a rule nor a baseline entry that `decide` could accept by.
    may_accept: bool = True
    #: The test's or fixture's own function.
    code: CodeType | None = None
    #: False to only look: nothing passes to a fixture, and nothing is marked as reported.
    final: bool = True


class Settlement:
    """Use it with automatic garbage collection off, so that it can tell what only a collection frees."""

    def __init__(self, ledger: Ledger, terms: Terms) -> None:
        self._ledger = ledger
        self._scene = ledger.scene
        self._terms = terms
        self._bundles: list[Bundle] = []
        #: The suspects behind the findings, and those that passed to a fixture.
        self.settled: list[Suspect] = []

    def findings(self, suspects: list[Suspect]) -> list[Finding]:
        self._terms.leftovers.drop()
        self._bundles = [
            each
            for each in bundle(self._ledger.alive(suspects))
            if self._counts(each) and not (each.whole and each.whole.reported)
        ]
        self._pass_to_fixtures()
        leaks = self._take_accepted() if self._terms.may_accept else []
        leaks += self._outlast()
        return self._merge(leaks)

    def wait_out(self, suspects: list[Suspect]) -> None:
        """Give these their chance to go away, by a wait or a collection."""
        self._bundles = bundle(self._ledger.alive(suspects))
        self._outlast()

    def report(self, suspects: list[Suspect]) -> list[Finding]:
        """Findings for suspects that have been settled already."""
        return self._merge(self._describe(bundle(suspects)))

    def _counts(self, each: Bundle) -> bool:
        return bool(each.parts) and each.kind not in self._scene.off and not each.is_spent

    def _describe(self, bundles: list[Bundle]) -> list[Leak]:
        return [leak for each in bundles if (leak := describe(each, self._ledger))]

    def _remove(self, bundles: list[Bundle]) -> None:
        removed = set(bundles)
        self._bundles = [each for each in self._bundles if each not in removed]

    def _refresh(self) -> bool:
        """Forget what has gone, and say whether anything has."""
        changed = False
        for each in self._bundles:
            alive = self._ledger.alive(each.parts)
            changed |= len(alive) < len(each.parts)
            each.parts = alive
        self._bundles = [each for each in self._bundles if self._counts(each)]
        return changed

    def _pass_to_fixtures(self) -> None:
        sources = self._scene.sources
        for fixture in self._ledger.fixtures:
            # The parts of an object that is gone are on their way out, or nobody's.
            candidates = [each for each in self._bundles if not each.whole or each.whole.ref() is not None]
            held = held_by(fixture.roots(), candidates, sources) if candidates else []
            threads = {id(part.birth) for each in held for part in each.parts}
            held += [e for e in self._bundles if e not in held and id(e.lead.birth.parent) in threads]
            self._remove(held)
            for part in (part for each in held for part in each.parts) if self._terms.final else ():
                self._ledger.charge(part, fixture)
                self.settled.append(part)
        self._remove(held_by(self._terms.leftovers.permanent(), self._bundles, sources))

    def _verdict(self, leak: Leak) -> Finding:
        return self._terms.decide(to_finding([leak], self._terms.owner, self._scene.sources))

    def _take_accepted(self) -> list[Leak]:
        """What is accepted costs no wait and no collection."""
        leaks = [leak for leak in self._describe(self._bundles) if self._verdict(leak).severity == "accepted"]
        self._remove([leak.bundle for leak in leaks])
        return leaks

    def _outlast(self) -> list[Leak]:
        """Give everything its chance to go away, and return what counts as a leak all the same."""
        start, leftovers = unmocked.monotonic(), self._terms.leftovers
        on_self = self._describe(held_by([leftovers.instance()], self._bundles, self._scene.sources))
        if on_self:
            leftovers.drop_instance()
        self._wait(start + min(_BRIEF_WAIT, self._terms.grace))
        collected = self._collect()
        if self._wait(start + self._terms.grace):
            collected += self._collect()

        leaks, left = self._describe(self._bundles), set(self._bundles)
        for leak in on_self:
            if leak.bundle not in left and leak.kind in ("dataloader", "process", "shm", "cuda"):
                doubt = "only pytest holds it" if leak.kind in ("shm", "cuda") else ""
                leaks.append(replace(leak, holder=_ON_SELF, doubt=doubt))
            left.add(leak.bundle)
        if not leftovers.raised:
            doubt = "only a garbage collection stops it, because it is in a reference cycle"
            leaks += [replace(leak, doubt=doubt) for leak in collected if leak.bundle not in left]
        return leaks

    def _worth_waiting(self) -> bool:
        any_thread = background_activity(self._scene)
        outsider = any_thread and background_activity(self._scene, parts=False)
        return any(outsider if each.waits_for_close else self._may_end(each, any_thread) for each in self._bundles)

    def _may_end(self, each: Bundle, threads_at_work: bool) -> bool:
        with self._scene.faults.contained(each.lead.kind):
            return any(part.may_end(threads_at_work) for part in each.parts)
        return False

    def _wait(self, deadline: float) -> bool:
        """Wait while something may still go by itself. Says whether anything did."""
        progress, pause = False, 0.0005
        while True:
            # Asked first: a thread that is found to have finished has done all that it will.
            worth_waiting = self._worth_waiting()
            progress |= self._refresh()
            if not (worth_waiting and self._bundles and unmocked.monotonic() < deadline):
                return progress
            unmocked.sleep(pause)
            pause = min(2 * pause, 0.02)

    def _collect(self) -> list[Leak]:
        """Collect garbage, and return the groups of live processes that were garbage."""
        if not self._held():
            return []
        garbage: list[Leak] = []
        me = unmocked.get_ident()

        def watch(leak: Leak) -> object:
            def gone(ref: object) -> None:
                if unmocked.get_ident() == me:  # another thread letting go of it just now is no collection
                    garbage.append(leak)

            instance = leak.bundle.whole.ref() if leak.bundle.whole else None
            return None if instance is None else weakref.ref(instance, gone)

        processes = [each for each in self._bundles if each.lead.rank is Rank.PROCESS]
        watches = [watch(leak) for leak in self._describe(processes)]
        # The young generations cost a hundredth. If the owner is among them, so is all that it has made.
        all_young = are_young(each.lead.birth.tenure for each in self._held())
        self._collect_generation(1)
        if (left := self._held()) and not (all_young and in_users_globals(left, self._scene.sources)):
            self._collect_generation(2)
        del watches
        return garbage

    def _held(self) -> list[Bundle]:
        return [each for each in self._bundles if each.lead.held]

    def _collect_generation(self, generation: int) -> None:
        shielded = [shield() for shield in self._scene.shields]
        gc.collect(generation)
        del shielded
        self._refresh()

    def _merge(self, leaks: list[Leak]) -> list[Finding]:
        """Leaks of one sort from one origin are one finding."""
        alike: dict[object, tuple[Finding, list[Leak]]] = {}
        for leak in leaks:
            verdict, facts = self._verdict(leak), leak.leads[0]
            key = verdict.kind, verdict.subject, verdict.origin, verdict.severity, facts.state, leak.holder
            alike.setdefault(key, (verdict, []))[1].append(leak)
            self.settled += leak.bundle.parts
            if leak.bundle.whole and self._terms.final:
                leak.bundle.whole.reported = True
        findings = []
        for verdict, group in alike.values():
            finding = to_finding(group, self._terms.owner, self._scene.sources)
            finding = replace(finding, severity=verdict.severity, reason=verdict.reason)
            if verdict.severity != "accepted" and finding.holder is None:
                with self._scene.faults.contained("kept by"):
                    finding = self._with_holder(finding, group[0].bundle)
            findings.append(finding)
        return findings

    def _with_holder(self, finding: Finding, leaked: Bundle) -> Finding:
        sources = self._scene.sources
        holder = find_holder(leaked, sources) if leaked.parts and "kept by" not in self._scene.faults else None
        if holder is None:
            return finding
        filled_at = None
        if holder.author is not None and finding.origin and not self._is_own_code(finding.origin):
            filled_at = finding.origin
        elif holder.author is CodeOrigin.LIBRARY:
            filled_at = sources.innermost(leaked.lead.birth.stack, CodeOrigin.LIBRARY)
        return replace(finding, holder=holder.path, filled_at=filled_at)

    def _is_own_code(self, frame: Frame) -> bool:
        code = self._terms.code
        if code is None:
            return True
        last = max(line or 0 for _, _, line in code.co_lines())
        nested = code.co_firstlineno <= frame.line <= last
        return self._scene.sources.short(code.co_filename) == frame.file and nested
