"""One replay in the search for an order's cause: what it is to run, and how the victims have ended in it."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from pytest_torchguard.model import Owner, ProcessEnd, TestRecord, counted, file_of
from pytest_torchguard.order.changes import Observations
from pytest_torchguard.order.endings import CRASHES, HANGS, IS_NOT_COLLECTED, ending_of, ending_of_unfinished, in_words
from pytest_torchguard.order.victims import Victim
from pytest_torchguard.policy.settings import RunInfo
from pytest_torchguard.replay.replayer import Replayer, why_unfinished
from pytest_torchguard.replay.requests import Collected, ReplayRequest
from pytest_torchguard.system.log import Mailbox

#: How the interpreter exits is not the question here.
_SECONDS_TO_EXIT = 5
#: A test hangs after these seconds, and this many times what the start and the slowest test have taken.
_LEAST_SECONDS_TO_HANG, _MARGIN = 10, 3


@dataclass
class Plan:
    #: What the line of progress calls it.
    what: str
    victims: Sequence[Victim]
    #: The files to import and the tests to run before the victims.
    parts: Sequence[Owner] = ()
    #: If given, all the tests to run, victims included. A single victim ends the replay once it ends as in the run.
    sequence: list[str] | None = None
    #: If given, the only test among the parts does nothing but set up these fixtures.
    fixtures: Collection[str] | None = None
    #: Whether to note the names that the victims' code uses.
    traced: bool = False
    #: If given, it compares what the parts change, and also these globals of libraries, each with its module.
    compared: Collection[tuple[str, str]] | None = None


@dataclass
class Trial:
    #: For each victim, how it has ended each time that it ran.
    endings: dict[Victim, list[str]]
    #: How long the last test took.
    seconds: float = 0
    #: Why a victim did not run, if one did not.
    problem: str = ""
    observations: Observations = field(default_factory=Observations)

    def shows(self, victim: Victim) -> bool:
        return victim.ending in self.endings[victim]

    @property
    def result(self) -> str:
        (victim, endings), *others = self.endings.items()
        if others:
            return f"{sum(map(self.shows, self.endings))} of {len(self.endings)} end as in the run"
        first_and_last = dict.fromkeys(describe(how, victim) for how in endings[:1] + endings[-1:])
        return ", and then ".join(first_and_last) or f"not conclusive: {self.problem}"


#: The search needs nothing else of a replay, so its tests can simulate a suite.
RunTrial = Callable[[Plan], Trial]


def describe(how: str, victim: Victim) -> str:
    is_another = how != victim.ending and in_words(how) == in_words(victim.ending)
    return in_words(how) + " in another way" * is_another


def names_of(parts: Sequence[Owner]) -> str:
    """For a line of progress."""
    if len(parts) == 1:
        return parts[0].name if parts[0].type == "test" else f"importing {parts[0].name}"
    tests = sum(part.type == "test" for part in parts)
    counts = (tests, "test"), (len(parts) - tests, "import")
    return " and ".join(counted(number, noun) for number, noun in counts if number) or "nothing"


def _keyword(nodeid: str) -> str:
    """What selects this test after `-k`, which takes only some characters."""
    start, bracket, case = nodeid.partition("[")
    return start.rpartition("::")[2] + (bracket + case) * bool(re.fullmatch(r"[\w.:/+\]-]*", case))


class Trials:
    def __init__(self, replayer: Replayer, info: RunInfo) -> None:
        self._replayer = replayer
        #: Only if clean-up may be a part of the result. Otherwise a victim's leak would slow each of its runs.
        self._guard = ["--torchguard"] * (info.settings.guard_all and info.settings.cleanup)
        self._whole_run = [*self._guard, *(argument for argument in info.args if argument != "--torchguard")]
        #: The longest that a test has taken in a replay, without hanging.
        self._slowest = 0.0

    def arguments(self, parts: Sequence[Owner], victim: Victim) -> list[str]:
        """Those of the command that shows the result."""
        order, own_file = victim.history.imported.files, file_of(victim.nodeid)
        files = [part.name for part in parts if part.type == "collection"]
        tests = [*(part.name for part in parts if part.type == "test"), victim.nodeid]
        targets, selection = [*tests, *files], [f"--deselect={file}" for file in files]
        if any(file in order[: order.index(own_file)] for file in files):
            # pytest imports the files of node ids before all others (pytest src/_pytest/main.py).
            targets = [file for file in order if file in map(file_of, targets)]
            selection += ["-k", " or ".join(map(_keyword, tests))]
        return [*self._guard, *self._replayer.arguments(targets), *selection]

    def patience(self, victim: Victim) -> float:
        """The seconds after which a test is taken to hang."""
        slowest = max(self._slowest, *victim.history.tests.values())
        return _LEAST_SECONDS_TO_HANG + _MARGIN * (victim.history.imported.seconds + slowest)

    def run(self, plan: Plan) -> Trial:
        first, *others = plan.victims
        tests = [part.name for part in plan.parts if part.type == "test"]
        nodeids = [victim.nodeid for victim in plan.victims]
        if plan.sequence is None:
            self._replayer.require(sum(first.history.tests[test] for test in tests))
        # Nothing tells how long a test that crashed or hung needs, until it has run alone.
        is_untimed = first.ending.startswith(CRASHES) or (first.ending == HANGS and not plan.parts)
        arguments, files = self._what_to_collect(plan)
        request = ReplayRequest(
            plan.sequence or tests + nodeids,
            files,
            exit_timeout=_SECONDS_TO_EXIT,
            patience=None if is_untimed else self.patience(first),
            stop_at=None if others else (first.nodeid, first.ending),
            only_fixtures={} if plan.fixtures is None else {tests[0]: plan.fixtures},
            traced=nodeids if plan.traced else (),
            compared=None if plan.compared is None else (plan.parts[0].name, plan.compared),
        )
        return self._replayer.run(arguments, request, plan.what, functools.partial(self._read, plan))

    def _what_to_collect(self, plan: Plan) -> tuple[list[str], list[str] | None]:
        """The arguments and the files. A command line has no room for thousands of tests."""
        first, *others = plan.victims
        if len(plan.parts) <= 10 and not others:
            return self.arguments(plan.parts, first), None
        needed = {file_of(name) for name in (*(part.name for part in plan.parts), *(v.nodeid for v in plan.victims))}
        if needed >= set(files := first.history.imported.files):
            return self._whole_run, None
        return self.arguments([], first), [file for file in files if file in needed]

    def _read(self, plan: Plan, end: ProcessEnd, mailbox: Mailbox) -> Trial:
        finished = [TestRecord(*fields) for fields in mailbox.read("finished")]
        ended = [(test.nodeid, ending_of(test)) for test in finished]
        if not (end.interrupted or end.out_of_time) and mailbox.is_whole():
            ended += [(test, ending_of_unfinished(test, end, mailbox)) for test in mailbox.running_tests()]
        self._slowest = max([self._slowest, *(test.seconds for test in finished if test.failure != HANGS)])
        endings = {victim: [how for test, how in ended if test == victim.nodeid] for victim in plan.victims}
        trial = Trial(endings, finished[-1].seconds if finished else 0, observations=Observations.read(mailbox))
        collected = Collected.read(mailbox)
        for victim in (victim for victim in plan.victims if not endings[victim]):
            trial.problem = why_unfinished(end, mailbox) or f"{victim.nodeid} {collected.why_not(victim.nodeid)}"
            if file_of(victim.nodeid) in collected.uncollected:  # it may need what another file's import does
                endings[victim].append(IS_NOT_COLLECTED)
        return trial
