"""A child's bad exit, known by what torch's native code writes to the stderr that the test runner captures.

Only what is written while such a child runs counts. So a test that prints those words itself is not blamed.
"""

import re
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchguard.model import ChildProcess
from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.exits import DAEMON_THREAD, DRIVER, PRODUCER, Signature, ending
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import UNOWNED, Creation, Description, Event

#: How C++ begins the text of an uncaught exception, and how torch begins a warning: `[W1230 01:02:03 file.cpp:16]`.
_NATIVE = r"(?:  what\(\):  |\[[WE]\d*[ \d:.]* \w+\.\w+:\d+\] )"
_FORMS = {
    DRIVER: rf"{_NATIVE}.*{DRIVER.words}.*",
    PRODUCER: rf"{_NATIVE}.*{PRODUCER.words}.*",
    DAEMON_THREAD: rf"{DAEMON_THREAD.words}(?=\r?\n|terminate called)",  # two ranks can write at once
}
_LONGEST_LINE = 2000
#: That of the shell behind `os.system`, which is not known.
_NO_PID = 0


@dataclass(eq=False)
class _Child:
    pid: int
    creation: Creation
    #: None until someone has waited for it.
    status: int | None = None


class _Words(NamedTuple):
    signature: Signature
    line: str
    #: Those that were running, the oldest first.
    children: list[_Child]


class ChildrensStderr:
    def __init__(self, context: TrackerContext, on_bad_exit: Callable[[int], None]) -> None:
        self._context = context
        self._on_bad_exit = on_bad_exit
        self._running: dict[int, _Child] = {}
        #: The ids of the `Popen`s that are starting, and whose stderr their caller reads.
        self._piped: set[int] = set()
        self._unfinished_line = ""
        self._unblamed: list[_Words] = []
        events = context.processes
        for before_a_start in events.forking, events.process_starting:
            before_a_start.add("exit", self._read)
        events.popen_starting.add("exit", self._popen_starting)
        events.tracked.add("exit", self._started)
        events.spawned.add("exit", self._spawned)
        for end in events.process_ended, events.waited_for:
            end.add("exit", self._ended)
        events.system_returned.add("exit", self._system_returned)
        context.before_stderr_is_cleared.append(lambda: context.patches.notify("exit", self._read_if_any_runs))

    def _popen_starting(self, popen: object, stdout: object, stderr: object) -> None:
        self._read()
        is_piped = stderr == subprocess.PIPE or (stderr, stdout) == (subprocess.STDOUT, subprocess.PIPE)
        (self._piped.add if is_piped else self._piped.discard)(id(popen))

    def _started(self, pid: int, creation: Creation) -> None:
        if creation.scope is not UNOWNED:
            self._running[pid] = _Child(pid, creation)

    def _spawned(self, pid: int, popen: object) -> None:
        if id(popen) in self._piped:  # the test may print what it reads, while the child still runs
            self._piped.discard(id(popen))
            self._running.pop(pid, None)

    def _system_returned(self, status: int) -> None:
        self._started(_NO_PID, self._context.creation())
        self._ended(_NO_PID, status)

    def _ended(self, pid: int, status: int) -> None:
        if child := self._running.get(pid):
            self._read()
            child.status = status
            self._running.pop(pid, None)
            if status == -signal.SIGABRT and child.creation.scope.guarded and self._context.read_stderr is None:
                self._context.unchecked.add("a child aborted, and without --capture=fd its last words can't be read")

    def _read_if_any_runs(self) -> None:
        if self._running:
            self._read()

    def _read(self, *args: object) -> None:
        children, read = list(self._running.values()), self._context.read_stderr
        text = self._unfinished_line + read() if read else ""
        self._unfinished_line = text[text.rfind("\n") + 1 :][-_LONGEST_LINE:] if children else ""
        for signature, form in _FORMS.items() if children else ():
            if signature.words in text and (found := re.search(form, text)):
                self._unblamed.append(_Words(signature, found[0].strip()[:_LONGEST_LINE], children))
                self._unfinished_line = ""

    def poll(self) -> list[Event]:
        if not (self._running or self._unblamed):
            return []
        self._read()
        events = []
        for words in list(self._unblamed):
            if ended := [child for child in reversed(words.children) if self._has_ended(child)]:
                self._unblamed.remove(words)
                events.append(self._blame(words, next((child for child in ended if child.status), ended[0])))
        for child in list(self._running.values()):
            if not child.creation.scope.open:
                self._running.pop(child.pid, None)
        return events

    def _has_ended(self, child: _Child) -> bool:
        return child.status is not None or not is_running(self._context.system, child.pid)

    def _blame(self, words: _Words, child: _Child) -> Event:
        self._on_bad_exit(child.pid)
        signature, composite = words.signature, child.creation.composite
        name = composite and (composite.type.process_noun or composite.attributes().get("_name"))
        description = Description(
            signature.name,
            signature.name,
            summary=f'a child process {ending(child.status) if child.status else "ended"}, after "{signature.words}"',
            details=(("output", words.line), ("meaning", signature.meaning)),
            fix=signature.fix.format(the_end="the child's work ends"),
            action="started",
            process=ChildProcess(child.pid, str(name or "a command"), None) if child.pid != _NO_PID else None,
        )
        return Event("exit", Creation(child.creation.scope, child.creation.stack), description)
