"""Running tests again in a fresh interpreter, leaving no trace."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable

from pytest_torchguard.shutdown.records import Brief, Folder, Order
from pytest_torchguard.shutdown.signatures import SLOW, Symptom, symptoms
from pytest_torchguard.shutdown.supervision import Supervisor, stop_trees
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.system.unmocked import read_file


class OutOfTime(Exception):
    """The budget has run out, or the user has interrupted."""


class Replayer:
    def __init__(self, supervisor: Supervisor, brief: Brief, say: Callable[[str], None]) -> None:
        self._supervisor = supervisor
        self._brief = brief
        self._say = say
        self.sources = SourceFiles(str(brief.settings.root))
        self.count = 0
        self.seconds_left = brief.settings.bisect_budget

    def _arguments(self, nodeids: list[str]) -> list[str]:
        """Those of a command that collects and runs nothing but these tests or files."""
        brief, targets = self._brief, []
        for nodeid in nodeids:
            file, separator, name = nodeid.partition("::")
            name = name if name.endswith("]") else name.partition("@")[0]  # xdist's group
            targets.append(os.path.relpath(brief.settings.root / file, brief.folder) + separator + name)
        return ["--torchguard", *brief.options, *targets]

    def command(self, nodeids: list[str]) -> str:
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        return shlex.join([python, "-m", "pytest", *self._arguments(nodeids)])

    def alone(self, nodeids: list[str], what: str, limit: float | None = None) -> list[Symptom]:
        """Run the very command that `command` prints."""
        return self._run(self._arguments(nodeids), Order(), what, limit)

    def within_the_suite(
        self, order: Order, what: str, seconds: float = 0, limit: float | None = None
    ) -> list[Symptom]:
        """Run with the user's own arguments. `seconds` is how long these tests took the first time."""
        if seconds and seconds > self.seconds_left:
            raise OutOfTime
        return self._run(self._brief.args, order, what, limit)

    def _run(self, args: list[str], order: Order, what: str, limit: float | None) -> list[Symptom]:
        """With a `limit` of its own, a replay does not count against the budget."""
        if self._supervisor.signalled or (limit is None and self.seconds_left <= 0):
            raise OutOfTime
        folder, start, bystanders = Folder.create(), time.monotonic(), _children()
        try:
            folder.post("order", order)
            env = {"TMPDIR": folder.path, "COVERAGE_FILE": folder.file("coverage"), "GITHUB_ACTIONS": ""}
            cache = [f"-ocache_dir={folder.file('cache')}"] if self._brief.last_failed else []
            end = args.index("--") if "--" in args else len(args)
            command = [sys.executable, "-m", "pytest", *args[:end], *cache, *args[end:]]
            pid = self._supervisor.spawn(command, folder, env, silent=True)
            outcome = self._supervisor.wait(pid, folder, relay=False, limit=limit or self.seconds_left)
            stop_trees(_children() - bystanders, reap=True)  # what the tests leaked, this time round
        finally:
            shutil.rmtree(folder.path, ignore_errors=True)
        seconds = time.monotonic() - start
        self.seconds_left -= seconds if limit is None else 0
        self.count += 1
        found = [symptom for symptom in symptoms(outcome, self.sources) if symptom.signature is not SLOW]
        result = "bad exit" if found else "clean" if outcome.farewell else "did not finish"
        self._say(f"torchguard: replay {self.count}: {what}: {result} ({seconds:.1f} s)")
        if outcome.disturbed:
            raise OutOfTime
        return found


def _children() -> set[int]:
    return set(map(int, read_file(f"/proc/self/task/{os.getpid()}/children").split()))
