"""Running tests again in a fresh interpreter, leaving no trace."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable

from pytest_torchguard.shutdown.linux import child_pids
from pytest_torchguard.shutdown.mailbox import Mailbox, ReplayRequest, RunInfo
from pytest_torchguard.shutdown.signatures import SLOW, Symptom, symptoms
from pytest_torchguard.shutdown.supervisor import Supervisor, stop_trees
from pytest_torchguard.system.source_files import SourceFiles


class OutOfTime(Exception):
    """The budget has run out, or the user has interrupted."""


class Replayer:
    def __init__(self, supervisor: Supervisor, info: RunInfo, say: Callable[[str], None]) -> None:
        self._supervisor = supervisor
        self._info = info
        self._say = say
        self.sources = SourceFiles(str(info.settings.root))
        self.count = 0
        self.seconds_left = info.settings.bisect_budget

    def _arguments(self, nodeids: list[str]) -> list[str]:
        """The arguments of a command that collects and runs nothing but these tests or files."""
        info, targets = self._info, []
        for nodeid in nodeids:
            file, separator, name = nodeid.partition("::")
            name = name if name.endswith("]") else name.partition("@")[0]  # xdist's group
            targets.append(os.path.relpath(info.settings.root / file, info.cwd) + separator + name)
        return ["--torchguard", *info.options, *targets]

    def command(self, nodeids: list[str]) -> str:
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        return shlex.join([python, "-m", "pytest", *self._arguments(nodeids)])

    def alone(self, nodeids: list[str], what: str, limit: float | None = None) -> list[Symptom]:
        """Run the very command that `command` prints."""
        return self._run(self._arguments(nodeids), ReplayRequest(), what, limit)

    def in_the_suite(
        self, request: ReplayRequest, what: str, seconds: float = 0, limit: float | None = None
    ) -> list[Symptom]:
        """Run with the user's own arguments. `seconds` is how long these tests took the first time."""
        if seconds and seconds > self.seconds_left:
            raise OutOfTime
        return self._run(self._info.args, request, what, limit)

    def _run(self, args: list[str], request: ReplayRequest, what: str, limit: float | None) -> list[Symptom]:
        """With a `limit` of its own, a replay does not count against the budget."""
        if self._supervisor.stop_signal or (limit is None and self.seconds_left <= 0):
            raise OutOfTime
        mailbox, start, earlier_children = Mailbox.create(), time.monotonic(), child_pids()
        try:
            mailbox.post("request", request)
            env = {"TMPDIR": mailbox.path, "COVERAGE_FILE": mailbox.file("coverage"), "GITHUB_ACTIONS": ""}
            cache = [f"-ocache_dir={mailbox.file('cache')}"] if self._info.last_failed else []
            end = args.index("--") if "--" in args else len(args)
            command = [sys.executable, "-m", "pytest", *args[:end], *cache, *args[end:]]
            pid = self._supervisor.spawn(command, mailbox, env, silent=True)
            outcome = self._supervisor.wait(pid, mailbox, limit=limit or self.seconds_left)
            stop_trees(child_pids() - earlier_children, reap=True)  # what the tests leaked in this replay
        finally:
            shutil.rmtree(mailbox.path, ignore_errors=True)
        seconds = time.monotonic() - start
        self.seconds_left -= seconds if limit is None else 0
        self.count += 1
        found = [symptom for symptom in symptoms(outcome, self.sources) if symptom.signature is not SLOW]
        result = "bad exit" if found else "clean" if outcome.manifest else "did not finish"
        self._say(f"torchguard: replay {self.count}: {what}: {result} ({seconds:.1f} s)")
        if outcome.interrupted:
            raise OutOfTime
        return found
