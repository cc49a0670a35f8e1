"""Finding by replays which tests, or which files, cause one symptom. An accepted one excuses only itself."""

import contextlib
from collections.abc import Callable, Collection, Iterator

from pytest_torchguard.exit.records import ExitManifest, Outcome
from pytest_torchguard.exit.replays import ExitReplays, Replay
from pytest_torchguard.exit.symptoms import Symptom
from pytest_torchguard.model import SESSION, Finding, Owner, counted, file_of, function_key, grouped
from pytest_torchguard.replay.replayer import CannotReplay
from pytest_torchguard.replay.requests import ReplayRequest
from pytest_torchguard.replay.search import Search, some_of
from pytest_torchguard.system.exits import HANG

START_UP = Owner("collection", "a conftest.py or a plugin")
_SOME_FILE = Owner("collection", "collection")
#: The owners of a symptom whose cause was not found.
NAMELESS = SESSION, _SOME_FILE
_SECONDS_FOR_A_REPLAYED_HANG = 10
#: With more accepted test functions than this, they share one replay.
_MOST_REPLAYED_ALONE = 8

Row = tuple[str, str]


class CulpritSearch:
    """Replays the tests of one process, or else collects its files, to find the cause of one symptom."""

    def __init__(
        self,
        symptom: Symptom,
        outcome: Outcome,
        manifest: ExitManifest,
        replayer: ExitReplays,
        is_excused: Callable[[Finding], bool],
    ) -> None:
        self._symptom = symptom
        self._manifest = manifest
        self._replayer = replayer
        self._is_excused = is_excused
        #: Those that are not excused so far.
        self._tests, self._files = list(outcome.tests), manifest.files
        #: Why it is not known whether other tests than the excused ones cause it too. Empty if it is.
        self.unchecked = ""
        #: The tests of each replay that has shown it.
        self._broken: list[list[str]] = []
        #: The tests of each replay that exited well, and that replay.
        self._clean: list[tuple[list[str], Replay]] = []
        #: How long a replay's exit may take. One that is only as slow as the run's own is no hang.
        self._exit_timeout = _SECONDS_FOR_A_REPLAYED_HANG + (0 if outcome.end.hung else 2 * outcome.end.seconds)
        self._any_hung = False
        self._last_found: list[Symptom] = []

    def findings(self, accepted: list[str]) -> list[Finding]:
        """`accepted` are the tests for which this symptom is, or one that the same race can give."""
        found: list[Finding] = []
        try:
            for cases in _by_function(accepted):
                found += self._excuse(cases)
            while not found or self._others_break():
                more = list(self._next_cause())
                if more[0].owner in NAMELESS and accepted and all(set(each) & {*accepted} for each in self._broken):
                    raise CannotReplay(dict(more[0].details)["not named"])
                found += more
                if more[0].owner in (*NAMELESS, START_UP) or not all(map(self._is_excused, more)):
                    break
                self._leave_out({each.owner.name for each in more})
                functions = {function_key(each.owner.name) for each in more}
                found += self._excuse([test for test in self._tests if function_key(test) in functions])
        except CannotReplay as reason:
            self.unchecked = str(reason)
        return found

    def _excuse(self, tests: list[str]) -> list[Finding]:
        """If these tests alone cause what is accepted for them, leave them out of all later replays."""
        if not (tests and self._tests_break(tests)):
            return []
        shared = "assumed", f"{counted(len(tests), 'test')} were replayed together" if len(tests) > 1 else ""
        shown = [each for each in self._last_found if _is_like(self._symptom, each)]
        findings = [symptom.finding(Owner("test", test), shared) for symptom in shown for test in tests]
        if not all(map(self._is_excused, findings)):
            return []
        self._leave_out(set(tests))
        return findings

    def _leave_out(self, names: Collection[str]) -> None:
        self._files = [file for file in self._files if file not in names]
        self._tests = [test for test in self._tests if test not in names and file_of(test) not in names]

    def _others_break(self) -> bool:
        try:
            return self._tests_break(self._tests)
        except CannotReplay:  # the budget may still do for the likely ones
            suspects = [test for test in self._tests if test in self._manifest.suspects]
            if 0 < len(suspects) < len(self._tests) and self._tests_break(suspects):
                return True
            raise

    def _next_cause(self) -> Iterator[Finding]:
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

    def _cause(self, search: Search[str], candidates: list[str]) -> tuple[list[str] | None, str]:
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
        files = None if self._files == self._manifest.files else self._files
        return self._breaks(self._request(tests, files), self._files, what)

    def _files_break(self, files: list[str]) -> bool:
        return self._breaks(self._request([], files), files, f"collecting {counted(len(files), 'file')}")

    def _breaks(self, request: ReplayRequest, files: list[str], what: str) -> bool:
        replay = self._replayer.in_the_suite(request, files, what)
        if replay.failure:  # the race that breaks the exit may have struck early, so try once more
            replay = self._replayer.in_the_suite(request, files, what)
        if replay.failure:
            raise CannotReplay(f"the replays prove nothing: {replay.failure}")
        if shows(self._symptom, replay):
            self._broken.append(request.tests)
            self._last_found = replay.found
            self._any_hung |= any(symptom.signature is HANG for symptom in replay.found)
            return True
        self._clean.append((request.tests, replay))
        return False

    def _assumption(self) -> Row:
        """Its text is empty unless a replay's exit was given less time than the run's."""
        text = f"a replay whose exit took over {self._exit_timeout:.0f} s was taken to hang"
        return "assumed", text if self._any_hung and self._exit_timeout < self._manifest.timeout else ""

    def _what_is_known(self, search: Search[str]) -> Iterator[Row]:
        """After a search that has named no test."""
        fewest = min(search.broken, key=len, default=[])
        yield "it is among", some_of(fewest)
        # A clean replay rules nothing out if the same tests have ended either way, or if a file was not collected.
        cleared = [
            [test for test in tests if test not in replay.missed]
            for tests, replay in self._clean
            if not (search.flaky or replay.missed.keys() & set(self._files))
        ]
        if cleared:
            most = max(cleared, key=len)
            what = f"collection, and {some_of(most)}" if most else "collection"
            yield "ruled out", f"{what}, as the whole cause: {counted(cleared.count(most), 'replay')} exited well"
        yield "reproduce", self._replayer.command(fewest if 0 < len(fewest) <= 10 else self._files)

    def _reproduction(self, tests: list[str], tries: int) -> Iterator[Row]:
        """Check that the command for just these tests shows the symptom. It may need another file's imports."""
        with contextlib.suppress(CannotReplay):
            for _ in range(tries):
                replay = self._replayer.alone(self._request(tests), "without the other files")
                if shows(self._symptom, replay):
                    if all(other.key != self._symptom.key for other in replay.found):
                        yield "run alone", replay.found[0].summary
                    break
            else:
                tests = self._files
        yield "reproduce", self._replayer.command(tests)

    def _findings_in_collection(self) -> Iterator[Finding]:
        files, search = self._files, Search(self._files_break)
        culprits, why = self._cause(search, files)
        if culprits is None:
            owners, row = [_SOME_FILE], ("not named", why)
        else:
            owners, row = [Owner("collection", file) for file in culprits] or [START_UP], _certainty(search, culprits)
        again = "reproduce", self._replayer.command(files if culprits is None else culprits or files[:1])
        for owner in owners:
            yield self._symptom.finding(owner, ("needs", "no test, only the imports"), row, self._assumption(), again)


def shows(symptom: Symptom, replay: Replay) -> bool:
    return any(_is_like(symptom, other) for other in replay.found)


def _is_like(symptom: Symptom, other: Symptom) -> bool:
    return other.key == symptom.key or (other.fatal and symptom.fatal)


def _by_function(tests: list[str]) -> list[list[str]]:
    cases = grouped(tests, function_key)
    return list(cases.values()) if len(cases) <= _MOST_REPLAYED_ALONE else [tests]


def _certainty(search: Search[str], culprits: list[str]) -> Row:
    """Its text is empty if the symptom came every time."""
    broken, replays = search.tally(culprits)
    without = len(search.broken) + len(search.clean) - replays
    text = f"it does not always happen: {broken} of {replays} replays with this cause broke"
    text += f", and {len(search.broken) - broken} of {without} without it" if without else ""
    return "how sure", text if broken < replays else ""
