"""One process that is still there."""

from __future__ import annotations

import contextlib
import linecache
import os
import signal
import subprocess
import sys
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from pytest_torchguard.heap.handles import each_has_one_holder
from pytest_torchguard.kinds.process.composites import PROCESS
from pytest_torchguard.model import counted
from pytest_torchguard.system.backend import is_running
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.source_files import RawFrame
from pytest_torchguard.system.unmocked import unmocked, wait_until
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.globs import path_glob
from pytest_torchguard.tracking.release import NotReleased
from pytest_torchguard.tracking.singletons import is_singleton
from pytest_torchguard.tracking.tracked import Creation, Description, PartType, Tracked

if TYPE_CHECKING:
    from pytest_torchguard.system.process_tree import ProcessTree

_POPEN = subprocess.Popen  # a test may replace it
_SECONDS_TO_GO = 2.0


class LiveProcess(Tracked):
    kind = "process"
    part_type = PartType.PROCESS
    #: The stack of the call that last sent it a signal.
    signalled_at: tuple[RawFrame, ...] = ()
    _tree: ProcessTree | None = None

    def __init__(
        self, context: TrackerContext, pid: int, started_by: float, creation: Creation, *, is_orphan: bool = False
    ) -> None:
        self._context = context
        self._pid = pid
        self._is_orphan = is_orphan
        #: A process that has this pid and began later is another one.
        self._started_by = started_by
        self.creation = creation

    def alive(self) -> bool:
        system = self._context.system
        info = system.process(self._pid)
        if info is None or info.started > self._started_by:
            return False
        # If we did not see it start, it may have been found before its exec, and turn out to be a singleton.
        return bool(self.creation.stack) or not is_singleton(system.command(self._pid))

    def describe(self) -> Description:
        system, pid = self._context.system, self._pid
        info, command = system.process(pid), system.command(pid)
        composite = self.creation.composite
        if composite and composite.type.process_noun:
            return Description(command, "process", "process", "still alive", str(pid), "pid")
        if info and info.zombie:
            zombie = Description(command, "zombie", "child process", "dead but never waited for", str(pid), "pid")
            return self._as_unjoined(zombie) if composite and composite.type is PROCESS else zombie
        # A forked Process has our own command line, which says nothing.
        name = composite.attributes().get("_name") if composite else None
        label = f"pid {pid}: {name or command}"
        # Only the program's name is the same in every run, and Python's says too little.
        program = command.partition(" ")[0]
        glob = "" if "python" in program.lower() or name else f"{path_glob(program)}*"
        if self._is_orphan or (info and info.parent == self._context.options.reaper):
            return Description(command, "orphan", "detached process", "still running", label, name_glob=glob)
        children = len(system.children_of(pid))
        details = (("parent of", counted(children, "more process")),) if children else ()
        return Description(command, "process", "child process", "still running", label, details=details, name_glob=glob)

    def _as_unjoined(self, zombie: Description) -> Description:
        sources = self._context.sources
        reason = "multiprocessing waits for it by itself, at its next start() or at exit"
        unjoined = zombie._replace(state="dead but never joined", note_reason=reason, fix="Call process.join().")
        if (call := sources.origin(self.signalled_at)) is None:
            return unjoined
        source = linecache.getline(os.path.join(sources.root, call.file), call.line).strip()
        details = (("stopped at", f"{call}\n    {source}".rstrip()),)
        fix = "Call process.join() after process.terminate()."
        return unjoined._replace(state="terminated but never joined", details=details, fix=fix)

    def _dropped_popen(self) -> Any:
        """`subprocess` keeps one that was dropped while it ran, to wait for it later (cpython Lib/subprocess.py)."""
        return next((each for each in list(vars(subprocess)["_active"] or ()) if each.pid == self._pid), None)

    def goes_by_itself(self) -> bool:
        if (popen := self._dropped_popen()) is None or is_running(self._context.system, self._pid):
            return False
        # Its pipes go with it, unless someone else has them.
        return each_has_one_holder(list(filter(None, (popen.stdin, popen.stdout, popen.stderr))))

    def may_end(self, threads_at_work: bool) -> bool:
        info, composite = self._context.system.process(self._pid), self.creation.composite
        if info is None or info.parent != unmocked.getpid():
            return True
        # A child of ours stays, as a zombie at least, until someone waits for it. For some, Python itself will.
        if self._dropped_popen() or (composite and composite.type is PROCESS):
            return not info.zombie or threads_at_work
        return _sigchld_may_reap() or threads_at_work

    def counted_as(self) -> Hashable:
        return None if self._is_orphan else self  # orphans are often a pool's workers, one for each core

    def handles(self) -> Iterable[Hashable]:
        return [("number", self._pid)]

    def after_exit(self) -> Tracked | None:
        info, composite = self._context.system.process(self._pid), self.creation.composite
        return None if (info and info.zombie) or (composite and composite.type.ends_with_parent) else self

    def before_release(self) -> None:
        from pytest_torchguard.system.process_tree import ProcessTree  # it needs psutil, which is slow to import

        self._tree = ProcessTree([self._pid])  # once the process has ended, nothing leads to its children

    def release(self) -> str:
        done = self._tree.end() if self._tree else ""
        if not self.alive():
            return done
        if not wait_until(self._reap, _SECONDS_TO_GO):
            raise NotReleased("it was sent SIGKILL, and has not gone yet")
        return done or "waited for it"

    def _reap(self) -> bool:
        """Returns whether it is gone. Its own object gets the first try, so that this learns the exit status."""
        popen = self.creation.composite.ref() if self.creation.composite else None
        if isinstance(popen, _POPEN):
            popen.poll()
        info = self._context.system.process(self._pid)
        for package in filter(None, map(sys.modules.get, MULTIPROCESSING)):
            package.active_children()  # this waits for those that have ended
        if info and info.zombie and self.alive() and hasattr(os, "WNOHANG"):
            with contextlib.suppress(ChildProcessError):  # it is for its own parent to wait for it
                os.waitpid(self._pid, os.WNOHANG)
        return not self.alive()


class MaybeAnothers(LiveProcess):
    """One that began while its owner ran, but may descend from another owner's process or from outside the run."""

    def describe(self) -> Description:
        reason = "a fixture's process, an earlier test's or one from before the run may have started it"
        fix = "If it is this test's, stop it. start_new_session=True on the command that starts it would prove that."
        return super().describe()._replace(note_reason=reason, fix=fix)

    def may_end(self, threads_at_work: bool) -> bool:
        return False  # a note is not worth a wait


def _sigchld_may_reap() -> bool:
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else signal.SIG_DFL
    return handler is not signal.SIG_DFL and not getattr(handler, "__module__", "").startswith("torch.")
