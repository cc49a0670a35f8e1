"""From the symptoms of a bad exit to findings that name its cause."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_torchguard.exit.records import ExitManifest, Outcome
from pytest_torchguard.exit.signatures import HANG, SLOW, Symptom, symptoms
from pytest_torchguard.model import SESSION, Finding, Owner, ProcessEnd, counted, printable, under_rules
from pytest_torchguard.policy.entries import owner_key
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.settings import RunInfo
from pytest_torchguard.replay.replayer import CannotReplay, Question, Replay, Replayer, Runner
from pytest_torchguard.replay.requests import ReplayRequest
from pytest_torchguard.replay.search import Search
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.source_files import SourceFiles

_START_UP = Owner("collection", "a conftest.py or a plugin")
_SECONDS_FOR_A_REPLAYED_HANG = 10

Row = tuple[str, str]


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
        self._say: Callable[[str], None] = lambda line: say(printable(line))
        self._no_replays = no_replays
        self._sources = SourceFiles(str(info.settings.root))
        tests = {name: test for outcome in outcomes for name, test in outcome.tests.items()}
        self._replayer = Replayer(Question("bad exit", self._symptoms_of_replay), runner, info, tests, self._say)
        #: Whether any exit was worse than slow.
        self.saw_bad_exit = False
        #: The tests whose exit was to be judged alone and could not be, each with the reason.
        self.not_isolated: dict[str, str] = {}
        self._found: dict[tuple[object, Owner], Finding] = {}

    def _symptoms_of_replay(self, end: ProcessEnd, mailbox: Mailbox) -> tuple[list[Symptom], str]:
        outcome = Outcome.read(end, mailbox)
        found = [symptom for symptom in symptoms(outcome, self._sources) if symptom.signature is not SLOW]
        return found, "its exit could not be recorded" if outcome.stderr is None else ""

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
            decided = self._under_rules(finding, manifest)
            self._found.setdefault((symptom.key, finding.owner), self._policy.conclude(decided))

    def _accepted_for(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest) -> list[Owner]:
        """The owners for whom a rule or the baseline accepts this symptom. If there are any, nothing is replayed."""
        policy = self._policy
        entries = policy.baseline.entries if policy.baseline else ()
        listed = {entry.owner for entry in entries if entry.kind == "exit"}
        owners = [
            SESSION,
            _START_UP,
            *(Owner("collection", file) for file in manifest.files if file in listed),
        ]
        tests = (Owner("test", test) for test in outcome.tests)
        owners += [test for test in tests if test.name in manifest.allow or owner_key(test) in listed]
        accepted = [owner for owner in owners if policy.accepts(self._under_rules(symptom.finding(owner), manifest))]
        return [SESSION] if SESSION in accepted else accepted

    def _name(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest) -> Iterator[Finding]:
        if evidence := symptom.evidence:
            tests = [evidence.owner.name] if evidence.owner.type != "fixture" else [*manifest.files]
            command = "" if self._policy.settings.rank else self._replayer.command(tests)  # it has no launcher
            yield symptom.finding(evidence.owner, ("reproduce", command))
        elif accepted := self._accepted_for(symptom, outcome, manifest):
            assumed = "assumed", "no test was replayed, because this exit is accepted for this owner"
            yield from (symptom.finding(owner, assumed) for owner in accepted)
        elif any(key == symptom.key and (owner.type != "test" or not outcome.tests) for key, owner in self._found):
            return  # another worker has shown that no test is needed, or that none can be named
        elif symptom.signature is SLOW:
            yield symptom.finding(SESSION)
        elif self._no_replays or self._policy.settings.bisect_budget == 0:
            why = self._no_replays or "torchguard_bisect_budget is 0"
            suspects = "suspects", _some([test for test in outcome.tests if test in manifest.suspects])
            yield symptom.finding(SESSION, ("not named", f"no test was replayed, because {why}"), suspects)
        else:
            self._say(f"torchguard: {symptom.summary}. Running tests again to find the cause.")
            yield from _CauseSearch(symptom, outcome, manifest, self._replayer).findings()

    def _isolate(self, outcome: Outcome, manifest: ExitManifest) -> None:
        named = {owner.name for _, owner in self._found}
        tests = [test for test in manifest.isolated if test in outcome.tests and test not in named]
        if tests and not self._no_replays:
            self._say(f"torchguard: running {counted(len(tests), 'test')} again, each in a fresh interpreter.")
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
        file = test.partition("::")[0]
        owner, doubt = symptom.evidence.owner if symptom.evidence else Owner("test", test), ""
        if any(key == symptom.key and known.name in (file, _START_UP.name) for key, known in self._found):
            return
        if symptom.evidence is None:
            imported = self._replayer.in_the_suite(ReplayRequest([], [file]), [file], f"collecting {file}", limit)
            if _shows(symptom, imported):
                owner = Owner("collection", file)
            elif imported.gap:
                doubt = f"whether collecting the file is enough to cause it: {imported.gap}"
        finding = symptom.finding(owner, ("not checked", doubt), ("reproduce", self._replayer.command([test])))
        yield replace(finding, summary=f"run alone, {finding.summary}")


class _CauseSearch:
    """Replays the tests of one process, or else collects its files, to find the cause of one symptom."""

    def __init__(self, symptom: Symptom, outcome: Outcome, manifest: ExitManifest, replayer: Replayer[Symptom]) -> None:
        self._symptom = symptom
        self._manifest = manifest
        self._tests = list(outcome.tests)
        self._replayer = replayer
        #: The tests of each replay that exited well, and that replay.
        self._clean: list[tuple[list[str], Replay[Symptom]]] = []
        #: How long a replay's exit may take. One that is only as slow as the run's own is no hang.
        self._exit_timeout = _SECONDS_FOR_A_REPLAYED_HANG + (0 if outcome.end.hung else 2 * outcome.end.seconds)
        self._any_hung = False

    def findings(self) -> Iterator[Finding]:
        search = Search(self._tests_break)
        culprits, why = self._cause(search, self._tests)
        if culprits is None:
            yield self._symptom.finding(SESSION, ("not named", why), *self._what_is_known(search))
        elif culprits:
            rows = [_certainty(search, culprits), self._assumption()]
            rows += self._reproduction(culprits, 3 if search.flaky else 1)
            for test in culprits:
                others = "only with", "\n".join(other for other in culprits if other != test)
                yield self._symptom.finding(Owner("test", test), others, *rows)
        else:
            yield from self._findings_in_collection()

    def _cause(self, search: Search, candidates: list[str]) -> tuple[list[str] | None, str]:
        """The culprits, or else None and why there are none."""
        self._clean.clear()
        try:
            culprits = search.cause(candidates, self._manifest.suspects)
        except CannotReplay as reason:
            return None, str(reason)
        if culprits is not None or search.broken:
            return culprits, "it comes and goes, or it needs many tests together"
        gap = self._clean[-1][1].gap
        return None, f"in the replays, {gap}" if gap else "it did not happen again"

    def _request(self, tests: list[str], files: list[str] | None = None) -> ReplayRequest:
        return ReplayRequest(tests, files, self._manifest.status, self._exit_timeout)

    def _tests_break(self, tests: list[str]) -> bool:
        what = tests[0] if len(tests) == 1 else counted(len(tests), "test") if tests else "no test"
        return self._breaks(self._request(tests), self._manifest.files, what)

    def _files_break(self, files: list[str]) -> bool:
        return self._breaks(self._request([], files), files, f"collecting {counted(len(files), 'file')}")

    def _breaks(self, request: ReplayRequest, files: list[str], what: str) -> bool:
        replay = self._replayer.in_the_suite(request, files, what)
        if replay.failure:  # the race that breaks the exit may have struck early, so try once more
            replay = self._replayer.in_the_suite(request, files, what)
        if replay.failure:
            raise CannotReplay(f"the replays prove nothing: {replay.failure}")
        if _shows(self._symptom, replay):
            self._any_hung |= any(symptom.signature is HANG for symptom in replay.found)
            return True
        self._clean.append((request.tests, replay))
        return False

    def _assumption(self) -> Row:
        """Its text is empty unless a replay's exit was given less time than the run's."""
        text = f"a replay whose exit took over {self._exit_timeout:.0f} s was taken to hang"
        return "assumed", text if self._any_hung and self._exit_timeout < self._manifest.timeout else ""

    def _what_is_known(self, search: Search) -> Iterator[Row]:
        """After a search that has named no test."""
        fewest = min(search.broken, key=len, default=[])
        yield "it is among", _some(fewest)
        # A clean replay rules nothing out if the same tests have ended either way, or if a file was not collected.
        cleared = [
            [test for test in tests if test not in replay.missed]
            for tests, replay in self._clean
            if not (search.flaky or replay.missed.keys() & set(self._manifest.files))
        ]
        if cleared:
            most = max(cleared, key=len)
            what = f"collection, and {_some(most)}" if most else "collection"
            yield "ruled out", f"{what}, as the whole cause: {counted(cleared.count(most), 'replay')} exited well"
        yield "reproduce", self._replayer.command(fewest if 0 < len(fewest) <= 10 else self._manifest.files)

    def _reproduction(self, tests: list[str], tries: int) -> Iterator[Row]:
        """Check that the command for just these tests shows the symptom. It may need another file's imports."""
        with contextlib.suppress(CannotReplay):
            for _ in range(tries):
                replay = self._replayer.alone(self._request(tests), "without the other files")
                if _shows(self._symptom, replay):
                    if all(other.key != self._symptom.key for other in replay.found):
                        yield "run alone", replay.found[0].summary
                    break
            else:
                tests = self._manifest.files
        yield "reproduce", self._replayer.command(tests)

    def _findings_in_collection(self) -> Iterator[Finding]:
        files, search = self._manifest.files, Search(self._files_break)
        culprits, why = self._cause(search, files)
        if culprits is None:
            owners, row = [Owner("collection", "collection")], ("not named", why)
        else:
            owners, row = [Owner("collection", file) for file in culprits] or [_START_UP], _certainty(search, culprits)
        again = "reproduce", self._replayer.command(files if culprits is None else culprits or files[:1])
        for owner in owners:
            yield self._symptom.finding(owner, ("needs", "no test, only the imports"), row, self._assumption(), again)


def _shows(symptom: Symptom, replay: Replay[Symptom]) -> bool:
    return any(other.key == symptom.key or (other.fatal and symptom.fatal) for other in replay.found)


def _some(names: list[str]) -> str:
    return f"{counted(len(names), 'test')} from {names[0]} to {names[-1]}" if len(names) > 2 else " and ".join(names)


def _certainty(search: Search, culprits: list[str]) -> Row:
    """Its text is empty if the symptom came every time."""
    broken, replays = search.tally(culprits)
    without = len(search.broken) + len(search.clean) - replays
    text = f"it does not always happen: {broken} of {replays} replays with this cause broke"
    text += f", and {len(search.broken) - broken} of {without} without it" if without else ""
    return "how sure", text if broken < replays else ""
