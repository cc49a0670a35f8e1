"""Learning that a child process has started, is signalled or was waited for. Each call is patched once, here."""

import os
import subprocess
from collections.abc import Callable
from typing import Any

from pytest_torchguard.system.imports import MULTIPROCESSING, Imports
from pytest_torchguard.system.patching import Call, Patches, forward

__tracebackhide__ = True

_CHECK = "process events"


class Listeners:
    """Those of one event. Its calls are patched when the first one is added."""

    def __init__(self, patches: Patches, install: Callable[[], None]) -> None:
        self._notify = patches.notify
        self._install = install
        self._listeners: list[tuple[str, Call]] = []

    def add(self, check: str, listener: Call) -> None:
        """A fault in the listener switches off this check."""
        self._listeners.append((check, listener))
        if len(self._listeners) == 1:
            self._install()

    def tell(self, *args: object) -> list[tuple[str, Any]]:
        """Returns each answer that is not None, with its listener's check."""
        answers = ((check, self._notify(check, listener, *args)) for check, listener in self._listeners)
        return [(check, answer) for check, answer in answers if answer is not None]


class ProcessEvents:
    def __init__(self, patches: Patches, imports: Imports) -> None:
        self._patches = patches
        self._imports = imports
        #: `listener()` before a fork or `os.system`. If it returns a function, that is then given the fork's pid.
        self.forking = Listeners(patches, self._patch_forks)
        #: `listener(pid, popen)` after any other start. `popen` is None for a bare pid, and a pid may come twice.
        self.spawned = Listeners(patches, self._patch_spawns)
        #: `listener(pid, creation)` once the process tracker has recorded a start.
        self.tracked = Listeners(patches, lambda: None)
        #: `listener(popen, stdout, stderr)` before `subprocess` starts one, with those two of its arguments.
        self.popen_starting = Listeners(patches, self._patch_popen)
        #: `listener(status)` after `os.system`.
        self.system_returned = Listeners(patches, self._patch_system)
        #: `listener(process)` before multiprocessing starts one. If it returns a function, that is then given the pid.
        self.process_starting = Listeners(patches, self._patch_process_start)
        #: `listener(pid, status)` whenever multiprocessing sees that one of its processes has ended.
        self.process_ended = Listeners(patches, self._patch_process_polls)
        #: `listener(pid, status)` when `os` or `subprocess` has waited for a child.
        self.waited_for = Listeners(patches, self._patch_waits)
        #: `listener(pid, number)` before the signal, since afterwards torch's SIGCHLD handler may raise at once.
        self.signalling = Listeners(patches, self._patch_signals)

    def _after(self, module: str, path: str, observer: Call) -> None:
        """`path` is that of a function or a method, in a module that may not be loaded yet."""

        def patch(loaded: Any) -> None:
            cls, _, name = path.rpartition(".")
            self._patches.after(_CHECK, getattr(loaded, cls) if cls else loaded, name, observer)

        self._imports.when_loaded(_CHECK, module, patch)

    def _patch_forks(self) -> None:
        def wrap_fork(fork: Call) -> Call:
            def wrapper() -> Any:
                waiting = self.forking.tell()
                result = forward(fork)  # Python 3.12 warns here if there are threads
                for check, started in waiting:
                    self._patches.notify(check, started, result if isinstance(result, int) else result[0])
                return result

            return wrapper

        # multiprocessing and pty look these up in `os` at each call (cpython Lib/multiprocessing/popen_fork.py).
        for name in "fork", "forkpty":
            self._patches.wrap(os, name, wrap_fork)
        self._patches.before(_CHECK, os, "system", lambda *args, **kwargs: self.forking.tell())

    def _patch_spawns(self) -> None:
        def by_pid(pid: int, *args: object, **kwargs: object) -> None:
            self.spawned.tell(pid, None)

        def by_popen(result: None, popen: Any, *args: object, **kwargs: object) -> None:
            if isinstance(popen.pid, int):  # not under a mock
                self.spawned.tell(popen.pid, popen)

        # Each returns the pid (cpython Modules/posixmodule.c, _posixsubprocess.c). Spawn and joblib use `fork_exec`.
        for module, name in ("os", "posix_spawn"), ("os", "posix_spawnp"), ("_posixsubprocess", "fork_exec"):
            self._after(module, name, by_pid)
        # Its third result is the pid (cpython Modules/_winapi.c).
        self._after("_winapi", "CreateProcess", lambda made, *args: by_pid(made[2]))
        # Each sets `self.pid` (cpython Lib/subprocess.py, multiprocessing/popen_forkserver.py, popen_spawn_win32.py).
        self._after("subprocess", "Popen._execute_child", by_popen)
        for package in MULTIPROCESSING:
            self._after(f"{package}.popen_forkserver", "Popen._launch", by_popen)
            self._after(f"{package}.popen_spawn_win32", "Popen.__init__", by_popen)

    def _patch_popen(self) -> None:
        def starting(popen: Any, stdin: object, stdout: object, stderr: object) -> None:
            self.popen_starting.tell(popen, stdout, stderr)

        # The constructor calls it on every system, just before the start (cpython Lib/subprocess.py).
        self._patches.before(_CHECK, subprocess.Popen, "_get_handles", starting)

    def _patch_system(self) -> None:
        def returned(status: int, *args: object, **kwargs: object) -> None:
            self.system_returned.tell(
                os.waitstatus_to_exitcode(status) if os.name == "posix" and status > 0 else status
            )

        self._after("os", "system", returned)

    def _patch_process_start(self) -> None:
        def wrap_start(start: Call) -> Call:
            def wrapper(process: Any, *args: Any, **kwargs: Any) -> Any:
                waiting = self.process_starting.tell(process)
                result = start(process, *args, **kwargs)
                for check, started in waiting if type(process.pid) is int else ():  # not under a mock
                    self._patches.notify(check, started, process.pid)
                return result

            return wrapper

        def patch(module: Any) -> None:
            # The `Process` of every start method inherits it (cpython Lib/multiprocessing/context.py).
            self._patches.wrap(module.BaseProcess, "start", wrap_start)

        for package in MULTIPROCESSING:
            self._imports.when_loaded(_CHECK, f"{package}.process", patch)

    def _patch_process_polls(self) -> None:
        def polled(status: int | None, popen: Any, *args: object, **kwargs: object) -> None:
            if status is not None:
                self.process_ended.tell(popen.pid, status)

        # `join` and `exitcode` both end in `poll`. Spawn inherits fork's (cpython Lib/multiprocessing/popen_fork.py).
        for package in MULTIPROCESSING:
            for start_method in "fork", "forkserver":
                self._after(f"{package}.popen_{start_method}", "Popen.poll", polled)
            self._after(f"{package}.popen_spawn_win32", "Popen.wait", polled)  # its `poll` calls this

    def _patch_waits(self) -> None:
        def waited(result: tuple[int, int], *args: object) -> None:
            pid, status = result
            if pid and not (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                self.waited_for.tell(pid, os.waitstatus_to_exitcode(status))

        def handled(result: None, popen: Any, *args: object, **kwargs: object) -> None:
            self.waited_for.tell(popen.pid, popen.returncode)

        # asyncio waits with this (cpython Lib/asyncio/unix_events.py), and so does many a user.
        if os.name == "posix":
            self._patches.after(_CHECK, os, "waitpid", waited)
        # `poll` has its own reference to `waitpid`, and passes the status to this method (cpython Lib/subprocess.py).
        self._patches.after(_CHECK, subprocess.Popen, "_handle_exitstatus", handled)

    def _patch_signals(self) -> None:
        def signalling(pid: object = None, number: object = None, *args: object, **kwargs: object) -> None:
            if isinstance(pid, int) and isinstance(number, int) and number:
                self.signalling.tell(abs(pid), number)

        # `terminate()` and `kill()` end in `os.kill` (cpython Lib/subprocess.py, multiprocessing/popen_fork.py).
        for name in "kill", "killpg":
            self._patches.before(_CHECK, os, name, signalling)
