"""Putting the run, and each xdist worker, under a watcher."""

from __future__ import annotations

import os
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_torchguard.plugin.internals import last_failed_file
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.shutdown.records import Brief, Folder
from pytest_torchguard.system import linux

_RUNS_NO_TESTS = ("collectonly", "help", "version", "showfixtures", "show_fixtures_per_test", "markers")
_DEBUGGERS = ("pydevd", "_pydevd_bundle", "debugpy")
# Options that select tests, spread them or write reports, which a command to reproduce leaves out.
_WITH_VALUE = (
    *("-k", "-m", "-n", "--deselect", "--numprocesses", "--maxprocesses", "--dist", "--tx", "--maxfail"),
    *("--junitxml", "--junit-xml", "--basetemp", "--html", "--report-log", "--splits", "--group"),
    *("--torchguard-json", "--torchguard-html", "--torchguard-baseline", "--cov-report", "--cov-fail-under"),
    *("--random-order-seed", "--random-order-bucket", "--randomly-seed"),
)
_WITHOUT_VALUE = (
    *("--torchguard", "--cov", "--random-order", "--lf", "--last-failed", "--ff", "--failed-first", "--nf"),
    *("--sw", "--stepwise", "--pdb", "--trace", "--pyargs", "--cache-clear"),
)


def why_unwatchable(config: pytest.Config, settings: Settings) -> str:
    """Empty if this process can be watched."""
    functions = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)}
    if settings.exit_timeout == 0:
        return "torchguard_exit_timeout is 0"
    if "exit" in settings.off:
        return "torchguard_allow has a bare `exit`"
    if not linux.available():
        return "the watcher needs Linux"
    if any(name in sys.modules for name in _DEBUGGERS) or any(module == "bdb" for module, _ in functions):
        return "a debugger is attached"
    from_shell = functions & {("_pytest.config", "console_main"), ("_pytest.config", "_console_main")}
    if not from_shell or list(config.invocation_params.args) != sys.argv[1:]:
        return "pytest.main() was called inside a program"
    if config.pluginmanager.has_plugin("capturemanager"):
        return "the plugin was loaded too late"
    return ""


def runs_tests(options: Any) -> bool:
    return not any(getattr(options, name, None) for name in _RUNS_NO_TESTS)


def _plain_options(config: pytest.Config) -> list[str]:
    kept, targets = [], set(config.getoption("file_or_dir") or ())
    arguments = iter(config.invocation_params.args)
    for argument in arguments:
        name = argument.partition("=")[0] if argument.startswith("--") else argument[:2]
        if name in _WITH_VALUE:
            if argument == name:
                next(arguments, None)
        elif argument == "--cov" and config.getoption("cov_source", None) not in ([], [True], None):
            next(arguments, None)
        elif not (name in _WITHOUT_VALUE or name.startswith("--torchguard-") or argument in targets):
            kept.append(argument)
    if config.pluginmanager.has_plugin("randomly"):
        kept.append("--randomly-dont-reorganize")
    return kept


def brief_for(config: pytest.Config, settings: Settings) -> Brief:
    folder, junit = config.invocation_params.dir, config.getoption("xmlpath", None)
    return Brief(
        settings=settings,
        folder=folder,
        args=list(config.invocation_params.args),
        options=_plain_options(config),
        junit=folder / Path(os.path.expandvars(junit)).expanduser() if junit else None,
        last_failed=last_failed_file(config),
    )


def watch_workers(specs: Sequence[Any], folder: Folder) -> str:
    """Returns why some are not watched, if any."""
    from pytest_torchguard.shutdown.launch import worker_command

    local = [spec for spec in specs if spec.popen and not spec.via]
    for spec in local:
        spec.python = f"{shlex.join(worker_command(folder))} {spec.python or shlex.quote(sys.executable)}"
    return "" if len(local) == len(specs) else "an xdist worker is remote"
