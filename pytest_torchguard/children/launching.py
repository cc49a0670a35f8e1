"""Giving each new child its config. pytest's process does this, and so does every guarded child.

A fork finds the config in its memory. multiprocessing's other children find the path of its file in the data that they
start from, and a command finds that in a variable. Every command gets it, since any may start a Python.
A bare `os.fork()`, `os.exec*()` or `os.posix_spawn()` gets none.
"""

import ctypes
import inspect
import itertools
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from pytest_torchguard.children.entry import VARIABLE
from pytest_torchguard.children.records import CHECK, ChildConfig, ChildOptions, Launched, ShellEnded
from pytest_torchguard.children.statuses import StatusRecorder
from pytest_torchguard.model import Owner
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext

__tracebackhide__ = True

_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?", re.IGNORECASE)
#: With one of these, Python runs no code at all.
_ONLY_PRINTS = {"-V", "-VV", "--version", "-h", "--help"}
_ENTRY = "try: from pytest_torchguard.children import entry\nexcept ImportError: pass\nelse: entry.start(config_file)"


class _Entry:
    """Unpickling this starts the guard, in an interpreter that has the plugin."""

    def __init__(self, config_file: str) -> None:
        self._config_file = config_file

    def __reduce__(self) -> tuple[Call, tuple[object, ...]]:
        return exec, (_ENTRY, {"config_file": self._config_file})


class Launcher:
    def __init__(
        self,
        context: TrackerContext,
        options: ChildOptions,
        *,
        wants_children: Callable[[Owner], bool],
        guard_fork: Callable[[ChildConfig, Any], None],
        own_config: ChildConfig | None = None,
    ) -> None:
        """`guard_fork(config, process)` is called in each fork that multiprocessing makes."""
        self._context = context
        self._options = options
        self._wants_children = wants_children
        self._guard_fork = guard_fork
        self._own_config = own_config
        self._to_parent = options.to_parent()
        self._statuses = StatusRecorder(context, options)
        #: Its attribute `config` is that of the `Process` that this thread is starting.
        self._starting = threading.local()

        context.processes.process_starting.add(CHECK, self._process_starting)
        # `Popen.__init__` passes it all arguments by position, with `env` the seventh (cpython Lib/subprocess.py).
        context.patches.wrap(subprocess.Popen, "_execute_child", self._wrap_popen)
        # It gives its line to `sh -c`, and takes no environment (cpython Modules/posixmodule.c).
        if own_config is None or inspect.isbuiltin(os.system):  # a fork may have inherited a test's fake
            context.patches.wrap(os, "system", self._wrap_system)
        for package in MULTIPROCESSING:
            context.imports.when_loaded(CHECK, f"{package}.process", self._patch_process)
            context.imports.when_loaded(CHECK, f"{package}.spawn", self._patch_spawn)

    def _prepare(self, name: str, is_python: bool) -> Launched | None:
        """None if the child that is about to start is not to be guarded."""
        creation, sources, own = self._context.creation(), self._context.sources, self._own_config
        owner, composite = creation.scope.owner, creation.composite
        if not self._wants_children(owner) or (composite and not composite.type.guards_processes):
            return None
        launch = f"{unmocked.getpid()}-{unmocked.monotonic()}-{unmocked.get_ident()}"
        # torchrun has no line of the user's, so its ranks take the line that started it.
        origin = sources.innermost(creation.stack, CodeOrigin.USER) or (own.origin if own else None)
        origin = origin or sources.origin(creation.stack)
        top_launch = own.top_launch if own else launch
        config = ChildConfig(self._options, launch, top_launch, owner, origin, self._options.requests().size())
        return Launched(config, None, name, sources.frames(creation.stack), is_python)

    def _saved(self, config: ChildConfig) -> str:
        file = self._options.config(config.launch)
        file.append(config)
        return file.path

    def _launched(self, launched: Launched, pid: object) -> None:
        if isinstance(pid, int):  # not under a mock
            self._statuses.follow(pid)
            self._to_parent.append(launched._replace(pid=pid))

    # multiprocessing

    def _process_starting(self, process: Any) -> Callable[[int], None] | None:
        self._starting.config = None
        if not (_is_standard(process) and (launched := self._prepare(process.name, is_python=True))):
            return None
        self._starting.config = launched.config

        def started(pid: int) -> None:
            self._starting.config = None
            self._launched(launched, pid)

        return started

    def _patch_process(self, module: Any) -> None:
        # A fork calls this at once, in a copy of the starting thread (cpython Lib/multiprocessing/popen_fork.py).
        self._context.patches.wrap(module.BaseProcess, "_bootstrap", self._wrap_bootstrap)

    def _wrap_bootstrap(self, bootstrap: Call) -> Call:
        def wrapper(process: Any, *args: Any, **kwargs: Any) -> Any:
            if config := vars(self._starting).pop("config", None):  # so this is a fork of the thread that started it
                with self._context.faults.contained(CHECK):
                    self._guard_fork(config, process)
            return bootstrap(process, *args, **kwargs)

        return wrapper

    def _patch_spawn(self, spawn: Any) -> None:
        def add_entry(data: dict[str, object], *args: object) -> None:
            if config := getattr(self._starting, "config", None):
                data["torchguard"] = _Entry(self._saved(config))

        # The child unpickles this dict first, and ignores unknown keys (cpython Lib/multiprocessing/spawn.py).
        self._context.patches.after(CHECK, spawn, "get_preparation_data", add_entry)

    # Commands

    def _wrap_popen(self, execute: Call) -> Call:
        notify = self._context.patches.notify

        def wrapper(popen: Any, *args: Any, **kwargs: Any) -> Any:
            launched, args = notify(CHECK, self._prepare_popen, args) or (None, args)
            result = execute(popen, *args, **kwargs)
            if launched:
                notify(CHECK, self._launched, launched, popen.pid)
            return result

        return wrapper

    def _prepare_popen(self, args: tuple[Any, ...]) -> tuple[Launched, tuple[Any, ...]] | None:
        argv, executable, preexec_fn, _, _, _, env, _, _, shell, *_ = args
        try:
            words = [os.fsdecode(word) for word in (argv if isinstance(argv, (list, tuple)) else [argv])]
            program = "sh" if shell else os.path.basename(os.fsdecode(executable or words[0]))
            env = None if env is None else dict(env.items())
        except (TypeError, IndexError, AttributeError):
            return None  # Popen will raise its own error
        if program in ("env", "printenv") and len(words) == 1:
            return None  # it would print our variable, and can start nothing
        is_python = bool(_PYTHON.fullmatch(program)) and _ONLY_PRINTS.isdisjoint(words[1:2])
        if not (launched := self._prepare(_name_of(words), is_python)):
            return None
        file = self._saved(launched.config)

        def before_exec() -> None:
            preexec_fn()
            os.putenv(VARIABLE, file)

        if env is None and preexec_fn:  # it may set variables, which an `env` of ours would leave out
            return launched, (*args[:2], before_exec, *args[3:])
        env = {VARIABLE: file} | (_inherited_environment() if env is None else env)  # a nested run's own value wins
        return launched, (*args[:6], env, *args[7:])

    def _wrap_system(self, system: Call) -> Call:
        notify = self._context.patches.notify

        def wrapper(command: Any) -> Any:
            launched, command = notify(CHECK, self._prepare_system, command) or (None, command)
            status = system(command)
            if launched and status != -1:
                ended = ShellEnded(launched.config.launch, os.waitstatus_to_exitcode(status))
                notify(CHECK, self._to_parent.append, ended)
            return status

        return wrapper

    def _prepare_system(self, line: object) -> tuple[Launched, str] | None:
        if not isinstance(line, (str, bytes)):
            return None
        line = os.fsdecode(line)
        if not (launched := self._prepare(_name_of([line]), is_python=False)):
            return None
        self._to_parent.append(launched)
        return launched, f"export {VARIABLE}={shlex.quote(self._saved(launched.config))}; {line}"


def _inherited_environment() -> dict[Any, Any]:
    """Not `os.environ`, which lacks what native code has set."""
    array: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    entries: list[bytes] = list(itertools.takewhile(bool, array or ()))  # it ends with a null pointer
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name}


def _is_standard(process: Any) -> bool:
    """False for a `Process` that starts in a way of its own, such as joblib's, and so would not get a config."""
    return str(getattr(process._Popen, "__module__", "")).partition(".")[0] in MULTIPROCESSING


def _name_of(words: list[str]) -> str:
    return " ".join(" ".join(words).replace(sys.executable, "python").split())
