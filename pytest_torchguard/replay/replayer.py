"""Running tests again in a fresh interpreter, leaving no trace, within a budget of time."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from pytest_torchguard.model import ProcessEnd, counted, error_line, printable, without_group
from pytest_torchguard.policy.settings import RunInfo, Settings
from pytest_torchguard.replay.requests import ReplayRequest
from pytest_torchguard.replay.restoring import Originals
from pytest_torchguard.system.exits import ending
from pytest_torchguard.system.log import RECORDS_LOST, Mailbox

_OVER_BUDGET = "the search needs more than torchguard_bisect_budget"
_TEMPORARY_FOLDER = ("TMPDIR", "TMP", "TEMP") if sys.platform == "win32" else ("TMPDIR",)


class CannotReplay(Exception):
    """The budget has run out, the user has interrupted, or replays prove nothing. The argument says which."""


class Runner(Protocol):
    """How a replay's process is run on this system."""

    def __call__(self, command: Sequence[str], mailbox: Mailbox, env: Mapping[str, str], limit: float) -> ProcessEnd:
        """It writes its output to the mailbox's file `output`, and leaves no process. Its tests get `limit` seconds."""


class Answer(Protocol):
    """What a replay has shown."""

    @property
    def result(self) -> str:
        """In a few words, for the line of progress."""


T = TypeVar("T", bound=Answer)


class Replayer:
    def __init__(self, runner: Runner, info: RunInfo, say: Callable[[str], None]) -> None:
        self._runner = runner
        self._info = info
        self._say = say
        self._count = 0
        self._seconds_left = info.settings.bisect_budget
        self._stopped = ""

    def tell(self, line: str) -> None:
        """Print one line on the search."""
        self._say(printable(f"torchguard: {line}"))

    @property
    def obstacle(self) -> str:
        """Why there can be no more replays. Empty while there can."""
        return self._stopped or _OVER_BUDGET * (self._seconds_left <= 0)

    def arguments(self, nodeids: Sequence[str]) -> list[str]:
        """Those of a command that collects and runs nothing but these tests or files."""
        info, targets = self._info, []
        for nodeid in nodeids:
            file, separator, name = without_group(nodeid).partition("::")
            name = name if name.isprintable() else name.partition("[")[0]  # no terminal could show that case
            targets.append(os.path.relpath(info.settings.root / file, info.cwd) + separator + name)
        return [*info.options, *targets]

    def command(self, arguments: list[str]) -> str:
        start = ["python" if _is_on_the_path("python", sys.executable) else sys.executable, *self._info.launcher]
        if len(self._info.launcher) == 1 and _is_on_the_path("pytest", self._info.launcher[0]):
            start = ["pytest"]
        return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)([*start, *arguments])

    def require(self, seconds: float) -> None:
        """Give up at once if a replay of this length can't end within the budget."""
        if seconds > max(self._seconds_left, 0):
            raise CannotReplay(_OVER_BUDGET)

    def run(
        self,
        arguments: list[str] | None,
        request: ReplayRequest,
        what: str,
        read: Callable[[ProcessEnd, Mailbox], T],
        limit: float | None = None,
    ) -> T:
        """Without `arguments` it has the user's own. With a `limit`, it does not count against the budget."""
        if self._stopped or (limit is None and self._seconds_left <= 0):
            raise CannotReplay(self.obstacle)
        start = time.monotonic()
        try:
            with self._leaving_no_trace() as (mailbox, env):
                mailbox.post("request", request)
                ended = self._runner(self._whole_command(arguments, mailbox), mailbox, env, limit or self._seconds_left)
                answer = read(ended, mailbox)
        except OSError as error:
            raise CannotReplay(f"a replay could not be set up: {error}") from None
        seconds = time.monotonic() - start
        self._seconds_left -= seconds if limit is None else 0
        self._count += 1
        self.tell(f"replay {self._count}: {what}: {answer.result} ({seconds:.1f} s)")
        if ended.interrupted:
            self._stopped = "the replays were interrupted"
            raise CannotReplay(self._stopped)
        if ended.out_of_time and limit is None:
            raise CannotReplay(_OVER_BUDGET)
        return answer

    def _whole_command(self, arguments: list[str] | None, mailbox: Mailbox) -> list[str]:
        info = self._info
        ours = [*info.seeds, *([f"-ocache_dir={mailbox.file('cache')}"] if info.last_failed else [])]
        if arguments is None:
            arguments = info.args
        else:  # pytest derives these two from the paths in its arguments, and those are now others
            ours += [f"--rootdir={info.settings.root}", *([f"--config-file={info.ini_file}"] if info.ini_file else [])]
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return [sys.executable, *info.launcher, *arguments[:end], *ours, *arguments[end:]]

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[tuple[Mailbox, dict[str, str]]]:
        """Gives a replay's mailbox, which is also its temporary folder, and its variables."""
        with contextlib.ExitStack() as stack:
            stack.callback((mailbox := Mailbox.create()).remove)
            stack.callback(self._restore, originals := Originals())
            env = dict.fromkeys(_TEMPORARY_FOLDER, mailbox.path)
            env |= {"COVERAGE_FILE": mailbox.file("coverage"), "GITHUB_ACTIONS": ""}
            yield mailbox, env | originals.variables(self._info.began)

    def _restore(self, originals: Originals) -> None:
        if errors := originals.restore():
            self.tell(f"could not put back {errors[0]}. The files' copies are in {originals.folder}")
            self._stopped = f"{counted(len(errors), 'file')} could not be put back after a replay"
            raise CannotReplay(self._stopped)


def why_unfinished(end: ProcessEnd, mailbox: Mailbox) -> str:
    """Empty if the replay's pytest has come to its end, and all its records are there."""
    if end.interrupted or end.out_of_time:
        return "it was interrupted" if end.interrupted else "it ran out of time"
    if not mailbox.is_whole():
        return RECORDS_LOST
    if mailbox.last("manifest"):
        return ""
    running = mailbox.running_tests()
    when = f"in {running[0]}" if running else f"before it had finished: {error_line(mailbox.text('output'))}"
    return f"pytest {'hung' if end.hung else ending(end.status)} {when}".rstrip(": ")


def why_no_replays(settings: Settings, mailboxes: Sequence[Mailbox], *, interrupted: bool) -> str:
    """Empty if the tests of this run may be replayed."""
    if not all(each.is_whole() for each in mailboxes):
        return RECORDS_LOST
    if interrupted:
        return "the run was interrupted"
    if settings.rank:
        return f"pytest is one of {settings.rank.world_size} ranks, and alone it would wait for the others"
    return ""


def _is_on_the_path(name: str, program: str) -> bool:
    return os.path.normcase(shutil.which(name) or "") == os.path.normcase(program)
