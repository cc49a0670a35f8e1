"""Running tests again in a fresh interpreter, leaving no trace, and learning which of them really ran."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pytest_torchguard.model import TestRecord
from pytest_torchguard.shutdown.linux import child_pids
from pytest_torchguard.shutdown.mailbox import (
    ExitManifest,
    Mailbox,
    Outcome,
    ReplayRequest,
    RunInfo,
    error_line,
    without_group,
)
from pytest_torchguard.shutdown.signatures import SLOW, Symptom, symptoms
from pytest_torchguard.shutdown.supervisor import Supervisor, stop_trees
from pytest_torchguard.system.source_files import SourceFiles

_OVER_BUDGET = "the search needs more than torchguard_bisect_budget"
_HOW_IT_ENDED = {"skipped": "was skipped", "error": "failed in a fixture", "failed": "failed"}


class CannotReplay(Exception):
    """The budget has run out, the user has interrupted, or replays prove nothing. The argument says which."""


class Replay(NamedTuple):
    symptoms: list[Symptom]
    #: The files that it did not collect, and the tests that it did not run to their end, each with what happened.
    missed: dict[str, str]
    #: Why it proves nothing at all, such as that pytest did not start.
    failure: str = ""

    @property
    def gap(self) -> str:
        """What it does not prove, in one line. Empty if it ran everything."""
        if self.failure or not self.missed:
            return self.failure
        (name, what), *others = self.missed.items()
        return f"{name} {what}" + (f", and {len(others)} more did not run either" if others else "")


class Replayer:
    def __init__(
        self, supervisor: Supervisor, info: RunInfo, first_run: Mapping[str, TestRecord], say: Callable[[str], None]
    ) -> None:
        self._supervisor = supervisor
        self._info = info
        self._first_run = first_run
        self._say = say
        self.sources = SourceFiles(str(info.settings.root))
        self._count = 0
        self._seconds_left = info.settings.bisect_budget

    def _arguments(self, nodeids: list[str]) -> list[str]:
        """The arguments of a command that collects and runs nothing but these tests or files."""
        info, targets = self._info, []
        for nodeid in nodeids:
            file, separator, name = without_group(nodeid).partition("::")
            targets.append(os.path.relpath(info.settings.root / file, info.cwd) + separator + name)
        return ["--torchguard", *info.options, *targets]

    def command(self, nodeids: list[str]) -> str:
        start = ["python" if shutil.which("python") == sys.executable else sys.executable, *self._info.launcher]
        if self._info.launcher == [shutil.which("pytest")]:
            start = ["pytest"]
        return shlex.join([*start, *self._arguments(nodeids)])

    def alone(self, request: ReplayRequest, what: str, limit: float | None = None) -> Replay:
        """Run the command that `command` prints for these tests."""
        # pytest derives these two from the paths in its arguments, and those are now others.
        same_project = [f"--rootdir={self._info.settings.root}"]
        same_project += [f"--config-file={self._info.ini_file}"] if self._info.ini_file else []
        return self._run([*same_project, *self._arguments(request.tests)], request, [], what, limit)

    def in_the_suite(self, request: ReplayRequest, files: list[str], what: str, limit: float | None = None) -> Replay:
        """Run with the user's own arguments. It is expected to collect these files."""
        if sum(self._first_run[test].seconds for test in request.tests) > max(self._seconds_left, 0):
            raise CannotReplay(_OVER_BUDGET)
        return self._run(self._info.args, request, files, what, limit)

    def _run(self, args: list[str], request: ReplayRequest, files: list[str], what: str, limit: float | None) -> Replay:
        """With a `limit` of its own, a replay does not count against the budget."""
        if limit is None and self._seconds_left <= 0:
            raise CannotReplay(_OVER_BUDGET)
        mailbox, start, earlier_children = Mailbox.create(), time.monotonic(), child_pids()
        try:
            mailbox.post("request", request)
            env = {"TMPDIR": mailbox.path, "COVERAGE_FILE": mailbox.file("coverage"), "GITHUB_ACTIONS": ""}
            cache = [f"-ocache_dir={mailbox.file('cache')}"] if self._info.last_failed else []
            end = args.index("--") if "--" in args else len(args)
            command = [sys.executable, *self._info.launcher, *args[:end], *cache, *args[end:]]
            pid = self._supervisor.spawn(command, mailbox, env, silent=True)
            outcome = self._supervisor.wait_for_replay(pid, mailbox, limit or self._seconds_left)
            stop_trees(child_pids() - earlier_children, reap=True)  # what the tests leaked in this replay
            replay = self._read(outcome, mailbox, request.tests, files)
        finally:
            shutil.rmtree(mailbox.path, ignore_errors=True)
        seconds = time.monotonic() - start
        self._seconds_left -= seconds if limit is None else 0
        self._count += 1
        result = "bad exit" if replay.symptoms else f"not conclusive: {replay.gap}" if replay.gap else "clean"
        self._say(f"torchguard: replay {self._count}: {what}: {result} ({seconds:.1f} s)")
        if self._supervisor.asked_to_stop:
            raise CannotReplay("the replays were interrupted")
        if outcome.out_of_time and limit is None:
            raise CannotReplay(_OVER_BUDGET)
        return replay

    def _read(self, outcome: Outcome, mailbox: Mailbox, tests: list[str], files: list[str]) -> Replay:
        if outcome.interrupted or outcome.out_of_time:
            return Replay([], {}, "it was interrupted" if outcome.interrupted else "it ran out of time")
        if (manifest := outcome.manifest) is None:
            running = mailbox.running_tests()
            when = f"in {running[0]}" if running else f"before it had finished: {error_line(mailbox.text('output'))}"
            return Replay([], {}, f"pytest {outcome.ending} {when}".rstrip(": "))
        found = [symptom for symptom in symptoms(outcome, self.sources) if symptom.signature is not SLOW]
        missed = {file: _not_collected(file, manifest) for file in files if file not in manifest.files}
        missed |= {test: what for test in tests if (what := self._why_missed(test, manifest))}
        replay = Replay(found, missed)
        if not found and files and missed.keys() >= set(files):
            return replay._replace(failure=replay.gap)
        if not found and not outcome.recorded:
            return replay._replace(failure="its exit could not be recorded")
        return replay

    def _why_missed(self, test: str, manifest: ExitManifest) -> str:
        """Empty if it passed, or stopped where it had stopped in the first run."""
        file = test.partition("::")[0]
        record = manifest.tests.get(test) or manifest.tests.get(without_group(test))
        if record is None or record.outcome == "running":
            return "did not run" if file in manifest.files else _not_collected(file, manifest)
        first = self._first_run[test]
        if record.outcome == "passed" or (record.outcome, record.failed_at) == (first.outcome, first.failed_at):
            return ""
        return f"{_HOW_IT_ENDED[record.outcome]} ({record.reason})"


def _not_collected(file: str, manifest: ExitManifest) -> str:
    reasons = (reason for path, reason in manifest.uncollected.items() if path == "." or file.startswith(path))
    return "was not collected" + next((f" ({reason})" for reason in reasons), "")
