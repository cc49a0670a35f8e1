"""From the symptoms of a bad exit to findings that name its cause."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_torchguard.exit.culprits import NAMELESS, START_UP, CulpritSearch, shows
from pytest_torchguard.exit.records import ExitManifest, Outcome
from pytest_torchguard.exit.replays import ExitReplays
from pytest_torchguard.exit.symptoms import Symptom, symptoms
from pytest_torchguard.model import SESSION, Finding, Owner, counted, file_of, function_key, under_rules
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import RunInfo
from pytest_torchguard.replay.replayer import CannotReplay, Replayer, Runner
from pytest_torchguard.replay.requests import ReplayRequest
from pytest_torchguard.replay.search import some_of
from pytest_torchguard.system.exits import FATAL, SLOW
from pytest_torchguard.system.source_files import SourceFiles

#: Only a rule for the whole run, or a baseline entry for `*`, accepts its findings.
_ANY_TEST = Owner("test", "")
_NO_ENTRY = (
    "no entry was written: without a test's name it would accept every later one too.\n"
    "Update again with a larger torchguard_bisect_budget, or with fewer tests. Otherwise accept it by a rule."
)


class ExitBlame:
    def __init__(
        self,
        policy: Policy,
        info: RunInfo,
        outcomes: list[Outcome],
        runner: Runner,
        say: Callable[[str], None],
        no_replays: str,
    ) -> None:
        """`no_replays` says why no test may be replayed. It is empty if tests may."""
        self._policy = policy
        self._outcomes = outcomes
        self._no_replays = no_replays
        self._sources = SourceFiles(str(info.settings.root))
        tests = {name: test for outcome in outcomes for name, test in outcome.tests.items()}
        replayer = Replayer(runner, info, say)
        self._tell, self._replayer = replayer.tell, ExitReplays(replayer, tests, self._sources)
        #: Whether any exit was worse than slow.
        self.saw_bad_exit = False
        #: The tests whose exit was to be judged alone and could not be, each with the reason.
        self.not_isolated: dict[str, str] = {}
        self._found: dict[tuple[object, Owner], Finding] = {}

    def _under_rules(self, finding: Finding, manifest: ExitManifest) -> Finding:
        return under_rules(finding, self._policy.settings.rules(manifest.allow.get(finding.owner.name, ())))

    def findings(self) -> list[Finding]:
        ended = [(outcome, outcome.manifest) for outcome in self._outcomes if outcome.manifest]
        for outcome, manifest in ended:
            for symptom in symptoms(outcome, self._sources):
                self._keep(symptom, manifest, self._name(symptom, outcome, manifest))
        for outcome, manifest in ended:
            self._isolate(outcome, manifest)
        return list(self._found.values())

    def _keep(self, symptom: Symptom, manifest: ExitManifest, findings: Iterator[Finding]) -> None:
        for finding in findings:
            self.saw_bad_exit |= symptom.signature is not SLOW
            ruled = self._under_rules(finding, manifest)
            if finding.owner in NAMELESS and symptom.signature is not SLOW:
                ruled = replace(ruled, why_no_entry=_NO_ENTRY)
            (decided,) = self._policy.conclude([ruled])
            self._found.setdefault((symptom.key, finding.owner), decided)

    def _is_accepted(self, finding: Finding, manifest: ExitManifest) -> bool:
        return not self._policy.unaccepted([self._under_rules(finding, manifest)])

    def _accepted_for(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest) -> list[Owner]:
        """The tests and imports for which a rule or the baseline accepts this symptom."""
        entries = self._policy.baseline.entries if self._policy.baseline else ()
        listed = {function_key(entry.owner) for entry in entries if entry.kind == "exit"}
        owners = [START_UP, *(Owner("collection", file) for file in manifest.files if file in listed)]
        owners += [
            Owner("test", test) for test in outcome.tests if test in manifest.allow or function_key(test) in listed
        ]
        return [owner for owner in owners if self._is_accepted(symptom.finding(owner), manifest)]

    def _name(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest) -> Iterator[Finding]:
        if evidence := symptom.evidence:
            tests = [evidence.owner.name] if evidence.owner.type != "fixture" else [*manifest.files]
            command = "" if self._policy.settings.rank else self._replayer.command(tests)  # it has no launcher
            yield symptom.finding(evidence.owner, ("reproduce", command))
        elif self._is_accepted(symptom.finding(_ANY_TEST), manifest):
            yield symptom.finding(SESSION)
        elif not outcome.tests and any(key == symptom.key for key, _ in self._found):
            return  # xdist's controller has imported what its workers have
        elif (symptom.key, START_UP) in self._found or self._fails_for_no_test(symptom):
            return  # another worker has shown that no test is needed, or that none can be named
        elif symptom.signature is SLOW:
            yield from self._assumed(symptom, outcome, manifest, "it is only slow") or [symptom.finding(SESSION)]
        elif self._no_replays or self._policy.settings.bisect_budget == 0:
            why = f"no test was replayed, because {self._no_replays or 'torchguard_bisect_budget is 0'}"
            suspects = "suspects", some_of([test for test in outcome.tests if test in manifest.suspects])
            nameless = symptom.finding(SESSION, ("not named", why), suspects)
            yield from self._assumed(symptom, outcome, manifest, why) or [nameless]
        else:
            self._tell(f"{symptom.summary}. Running tests again to find the cause.")
            yield from self._search(symptom, outcome, manifest)

    def _fails_for_no_test(self, symptom: Symptom) -> bool:
        found = (each for (key, owner), each in self._found.items() if key == symptom.key and owner.type != "test")
        return any(each.severity != "accepted" for each in found)

    def _search(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest) -> list[Finding]:
        def is_excused(finding: Finding) -> bool:
            return self._policy.settings.update_baseline or self._is_accepted(finding, manifest)

        alike = [symptom, *(symptom._replace(signature=each) for each in FATAL if symptom.fatal)]
        accepted = {owner.name for each in alike for owner in self._accepted_for(each, outcome, manifest)}
        search = CulpritSearch(symptom, outcome, manifest, self._replayer, is_excused)
        found = search.findings([test for test in outcome.tests if test in accepted])
        if not search.unchecked:
            return found
        nameless = symptom.finding(SESSION, ("not named", search.unchecked))
        named = {finding.owner for finding in found}
        assumed = [
            each for each in self._assumed(symptom, outcome, manifest, search.unchecked) if each.owner not in named
        ]
        if found or assumed:
            self._tell(f"not checked whether only what is accepted causes it: {search.unchecked}")
        return found + assumed or [nameless]

    def _assumed(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest, why: str) -> list[Finding]:
        """Nothing proves another cause, so it is taken for that of those for which it is accepted."""
        owners = self._accepted_for(symptom, outcome, manifest)
        return [symptom.finding(owner, ("assumed", f"it is accepted for this owner, and {why}")) for owner in owners]

    def _isolate(self, outcome: Outcome, manifest: ExitManifest) -> None:
        named = {owner.name for _, owner in self._found}
        tests = [test for test in manifest.isolated if test in outcome.tests and test not in named]
        if tests and not self._no_replays:
            self._tell(f"running {counted(len(tests), 'test')} again, each in a fresh interpreter.")
        for test in tests:
            if not self._no_replays:
                try:
                    self._run_alone(test, 120 + 10 * outcome.tests[test].seconds, manifest)
                except CannotReplay as reason:
                    self._no_replays = str(reason)
            if self._no_replays:
                self.not_isolated[test] = f"{test} was not run alone, because {self._no_replays}"

    def _run_alone(self, test: str, limit: float, manifest: ExitManifest) -> None:
        replay = self._replayer.alone(ReplayRequest([test]), f"{test} alone", limit)
        if replay.gap:
            self.not_isolated[test] = f"run alone, {f'{test} proved nothing: ' if replay.failure else ''}{replay.gap}"
        for symptom in replay.found:
            self._keep(symptom, manifest, self._name_isolated(symptom, test, limit))

    def _name_isolated(self, symptom: Symptom, test: str, limit: float) -> Iterator[Finding]:
        file = file_of(test)
        owner, doubt = symptom.evidence.owner if symptom.evidence else Owner("test", test), ""
        if any(key == symptom.key and known.name in (file, START_UP.name) for key, known in self._found):
            return
        if symptom.evidence is None:
            imported = self._replayer.in_the_suite(ReplayRequest([], [file]), [file], f"collecting {file}", limit)
            if shows(symptom, imported):
                owner = Owner("collection", file)
            elif imported.gap:
                doubt = f"whether collecting the file is enough to cause it: {imported.gap}"
        finding = symptom.finding(owner, ("not checked", doubt), ("reproduce", self._replayer.command([test])))
        yield replace(finding, summary=f"run alone, {finding.summary}")
