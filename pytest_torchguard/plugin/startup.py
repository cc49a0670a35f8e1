"""What must be decided before any conftest is imported: whether this run gets a watcher."""

import os
import re
import sys
import traceback
from typing import Any, NamedTuple

import pytest

from pytest_torchguard.plugin.configuration import read_settings
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system import linux
from pytest_torchguard.system.log import MAILBOX_VARIABLE, Mailbox
from pytest_torchguard.system.ranks import this_rank
from pytest_torchguard.watcher.launch import watch_this_run

_RUNS_NO_TESTS = ("collectonly", "help", "version", "showfixtures", "show_fixtures_per_test", "markers")
_DEBUGGERS = ("pydevd", "_pydevd_bundle", "debugpy")
_PYTESTS_OWN_LAUNCHER = r"(^|[/\\])py\.?test(-\w+)?(\.\w+)?([/\\]__main__\.py)?$"


class Start(NamedTuple):
    """How a run began in which tests are likely to be guarded. Tracking then starts before collection."""

    mailbox: Mailbox | None = None
    unwatched: str = ""
    replaying: bool = False


def start(config: pytest.Config, marks_in_sight: bool) -> Start | None:
    options = config.known_args_namespace
    this_rank()  # now, before a conftest sets its variables
    if path := os.environ.pop(MAILBOX_VARIABLE, None):
        mailbox = Mailbox(path)
        if replaying := mailbox.has("request"):
            from pytest_torchguard.plugin.replaying import neutralise
            from pytest_torchguard.replay.saving import save_originals

            neutralise(options)
            if sys.flags.ignore_environment:  # then PYTHONPATH has not led to it
                save_originals()
        return Start(mailbox, replaying=replaying)
    try:
        settings = read_settings(config, options)
    except BadInput:
        return None  # it is read again, and reported, once all options are known
    needs_a_watcher = settings.guard_all or settings.stall or settings.searches_order or marks_in_sight
    if not (needs_a_watcher and runs_tests(options)):
        return None
    if unwatched := why_unwatchable(config, settings):
        return Start(unwatched=unwatched)
    if config.pluginmanager.has_plugin("capturemanager"):
        return None  # stdout is captured by now, so the run has to start over
    try:
        return Start(watch_this_run())
    except OSError as error:
        return Start(unwatched=f"the watcher could not start: {error}")


def why_unwatchable(config: pytest.Config, settings: Settings) -> str:
    """Empty if this process can be watched."""
    functions = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)}
    if settings.exit_timeout == 0:
        return "torchguard_exit_timeout is 0"
    if "exit" in settings.off:
        return "torchguard_allow has a bare `exit`"
    if any(name in sys.modules for name in _DEBUGGERS) or any(module == "bdb" for module, _ in functions):
        return "a debugger is attached"
    from_shell = functions & {("_pytest.config", "console_main"), ("_pytest.config", "_console_main")}
    if not from_shell or list(config.invocation_params.args) != sys.argv[1:]:
        return "pytest.main() was called inside a program"
    # Outside Linux the watcher always runs the command again. A script from stdin would then be empty.
    if sys.argv[0] == "-" or not (linux.available() or re.search(_PYTESTS_OWN_LAUNCHER, sys.argv[0])):
        return "pytest was started by a script, which would have to run twice"
    return ""


def runs_tests(options: Any) -> bool:
    return not any(getattr(options, name, None) for name in _RUNS_NO_TESTS)
