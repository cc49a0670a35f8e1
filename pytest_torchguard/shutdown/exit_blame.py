"""From the symptoms of a bad exit to findings that name its cause."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_torchguard.model import SESSION, Finding, Owner, Resource, counted
from pytest_torchguard.policy.entries import owner_key
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.shutdown.mailbox import ExitManifest, Outcome, ReplayRequest
from pytest_torchguard.shutdown.replay import OutOfTime, Replayer
from pytest_torchguard.shutdown.search import Search
from pytest_torchguard.shutdown.signatures import HANG, SLOW, Symptom, symptoms

_START_UP = Owner("collection", "a conftest.py or a plugin")


def _finding(symptom: Symptom, owner: Owner, *details: tuple[str, str]) -> Finding:
    signature, evidence = symptom.signature, symptom.evidence
    output = ("stacks" if signature is HANG else "output", symptom.output)
    rows = (output, ("meaning", signature.meaning), *details)
    return Finding(
        kind="exit",
        severity=signature.severity,
        owner=owner,
        summary=symptom.summary,
        subject=signature.name,
        origin=evidence.origin if evidence else None,
        stack=evidence.stack if evidence else (),
        resources=(Resource("exit", signature.name),),
        details=tuple(row for row in rows if row[1]),
        fix=signature.fix,
    )


class ExitBlame:
    def __init__(self, policy: Policy, replayer: Replayer, say: Callable[[str], None], may_replay: bool) -> None:
        self._policy = policy
        self._replayer = replayer
        self._say = say
        self._may_replay = may_replay
        #: Whether any exit was worse than slow.
        self.saw_bad_exit = False
        self._found: dict[tuple[object, Owner], Finding] = {}

    def findings(self, outcomes: list[Outcome]) -> list[Finding]:
        ended = [(outcome, outcome.manifest) for outcome in outcomes if outcome.manifest]
        for outcome, manifest in ended:
            for symptom in symptoms(outcome, self._replayer.sources):
                self._keep(symptom, manifest, self._name(symptom, manifest))
        with contextlib.suppress(OutOfTime):
            for _, manifest in ended if self._may_replay else ():
                self._isolate(manifest)
        return list(self._found.values())

    def _keep(self, symptom: Symptom, manifest: ExitManifest, findings: Iterator[Finding]) -> None:
        for finding in findings:
            self.saw_bad_exit |= symptom.signature is not SLOW
            decided = self._policy.decide(finding, manifest.allow.get(finding.owner.name, ()))
            self._found.setdefault((symptom.key, finding.owner), self._policy.conclude(decided))

    def _accepted_for(self, symptom: Symptom, manifest: ExitManifest) -> list[Owner]:
        """The owners for whom a rule or the baseline accepts this symptom. If there are any, nothing is replayed."""
        policy = self._policy
        entries = policy.baseline.entries if policy.baseline else ()
        listed = {entry.owner for entry in entries if entry.kind == "exit"}
        owners = [
            SESSION,
            _START_UP,
            *(Owner("collection", file) for file in manifest.files if file in listed),
        ]
        if policy.decide(_finding(symptom, SESSION)).severity != "accepted":
            tests = (Owner("test", test) for test in manifest.tests)
            owners += [test for test in tests if test.name in manifest.allow or owner_key(test) in listed]
        accepted = [
            owner
            for owner in owners
            if policy.decide(_finding(symptom, owner), manifest.allow.get(owner.name, ())).severity == "accepted"
        ]
        return [SESSION] if SESSION in accepted else accepted

    def _name(self, symptom: Symptom, manifest: ExitManifest) -> Iterator[Finding]:
        if evidence := symptom.evidence:
            tests = [evidence.owner.name] if evidence.owner.type != "fixture" else [*manifest.files]
            yield _finding(symptom, evidence.owner, ("reproduce", self._replayer.command(tests)))
        elif accepted := self._accepted_for(symptom, manifest):
            yield from (_finding(symptom, owner) for owner in accepted)
        elif any(key == symptom.key and (owner.type != "test" or not manifest.tests) for key, owner in self._found):
            return  # another worker has shown that no test is needed, or that none can be named
        elif symptom.signature is SLOW:
            yield _finding(symptom, SESSION)
        elif not self._may_replay or self._policy.settings.bisect_budget == 0:
            why = "torchguard_bisect_budget is 0" if self._may_replay else "the run was interrupted"
            yield _finding(symptom, SESSION, ("not named", f"no test was replayed, because {why}"))
        else:
            self._say(f"torchguard: {symptom.summary}. Running tests again to find the cause.")
            yield from self._search(symptom, manifest)

    def _search(self, symptom: Symptom, manifest: ExitManifest) -> Iterator[Finding]:
        def breaks(tests: list[str]) -> bool:
            what = tests[0] if len(tests) == 1 else counted(len(tests), "test") if tests else "no test"
            seconds = sum(manifest.tests[test] for test in tests)
            return _shows(symptom, self._replayer.in_the_suite(ReplayRequest(tests=tests), what, seconds))

        search = Search(breaks)
        try:
            culprits = search.cause(list(manifest.tests), manifest.suspects)
            why = "it came and went between replays" if search.repeated else "it did not happen again"
        except OutOfTime:
            culprits, why = None, "the search was interrupted, or needs more than torchguard_bisect_budget"
        if culprits is None:
            ruled_out = "nothing" if search.cleared is None else "collection"
            if cleared := search.cleared:
                ruled_out += f", and {counted(len(cleared), 'test')} from {cleared[0]} to {cleared[-1]}"
            again = ("reproduce", self._replayer.command(manifest.files))
            yield _finding(symptom, SESSION, ("not named", why), ("ruled out", ruled_out), again)
        elif culprits:
            reproduction = list(self._reproduction(symptom, culprits, manifest))
            for test in culprits:
                others = ("only with", "\n".join(other for other in culprits if other != test))
                yield _finding(symptom, Owner("test", test), others, *reproduction)
        else:
            yield from self._search_files(symptom, manifest.files)

    def _reproduction(self, symptom: Symptom, tests: list[str], manifest: ExitManifest) -> Iterator[tuple[str, str]]:
        with contextlib.suppress(OutOfTime):
            replayed = self._replayer.alone(tests, "without the other files")
            if not _shows(symptom, replayed):
                tests = manifest.files  # it also needs what another file does as it is imported
            elif all(other.key != symptom.key for other in replayed):
                yield "run alone", replayed[0].summary
        yield "reproduce", self._replayer.command(tests)

    def _search_files(self, symptom: Symptom, files: list[str]) -> Iterator[Finding]:
        def breaks(some: list[str]) -> bool:
            what = f"collecting {counted(len(some), 'file')}"
            return _shows(symptom, self._replayer.in_the_suite(ReplayRequest(some, []), what))

        culprits = None
        with contextlib.suppress(OutOfTime):
            culprits = Search(breaks).cause(files)
        unnamed = _START_UP if culprits == [] else Owner("collection", "collection")
        again = "reproduce", self._replayer.command(culprits or (files if culprits is None else files[:1]))
        for owner in [Owner("collection", file) for file in culprits or ()] or [unnamed]:
            yield _finding(symptom, owner, ("needs", "no test, only the imports"), again)

    def _isolate(self, manifest: ExitManifest) -> None:
        named = {owner.name for _, owner in self._found}
        tests = [test for test in manifest.isolated if test not in named]
        if tests:
            self._say(f"torchguard: running {counted(len(tests), 'test')} again, each in a fresh interpreter.")
        for test in tests:
            limit = 120 + 10 * manifest.tests.get(test, 0)
            for symptom in self._replayer.alone([test], f"{test} alone", limit):
                self._keep(symptom, manifest, self._name_isolated(symptom, test, limit))

    def _name_isolated(self, symptom: Symptom, test: str, limit: float) -> Iterator[Finding]:
        file = test.partition("::")[0]
        owner = symptom.evidence.owner if symptom.evidence else Owner("test", test)
        if any(key == symptom.key and known.name in (file, _START_UP.name) for key, known in self._found):
            return
        if symptom.evidence is None:
            imported = self._replayer.in_the_suite(ReplayRequest([file], []), f"collecting {file}", limit=limit)
            if _shows(symptom, imported):
                owner = Owner("collection", file)
        finding = _finding(symptom, owner, ("reproduce", self._replayer.command([test])))
        yield replace(finding, summary=f"run alone, {finding.summary}")


def _shows(symptom: Symptom, replayed: list[Symptom]) -> bool:
    return any(other.key == symptom.key or (other.fatal and symptom.fatal) for other in replayed)
