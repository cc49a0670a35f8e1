"""Starting pytest again under the watcher, when collection has found marks that nothing showed before it.

The first session ends as usual, so that plugins and exit callbacks release what they hold. It only prints no summary.
"""

import atexit
import os
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import pytest

from pytest_torchguard.plugin.internals import say_no_more
from pytest_torchguard.plugin.startup import Start, why_unwatchable
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.watcher.launch import CAN_EXEC, become_watcher_of

_KEY = "torchguard_start_over"


class StartingOver:
    """It is registered in a run that has no watcher but could have one, and in the xdist workers of such a run."""

    def __init__(self, config: pytest.Config, environ: Mapping[str, str], loaded_late: bool) -> None:
        """`environ` is from before any test module was imported."""
        self._config = config
        self._environ = environ
        self._loaded_late = loaded_late
        self.advice = "Pass -p torchguard" if loaded_late else "Import the mark in a conftest.py"
        self._has_ended = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_KEY] = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if _KEY in getattr(node, "workeroutput", {}) and not self._has_ended:
            self.end_session()

    def end_session(self) -> NoReturn:
        if hasattr(self._config, "workerinput"):
            vars(self._config)["workeroutput"][_KEY] = True
        else:
            last_line = f"\ntorchguard: starting over, to watch the exit. {self.advice} to save that time."
            say_no_more(self._config, last_line)
            self._has_ended = True
        pytest.exit("torchguard is starting over", returncode=pytest.ExitCode.INTERRUPTED)

    def if_session_was_ended(self) -> None:
        if not self._has_ended:
            return
        atexit._run_exitfuncs()  # an exec would skip them
        sys.stdout.flush()
        os.chdir(self._config.invocation_params.dir)
        args = self._config.invocation_params.args
        launcher = sys.orig_argv[1 : len(sys.orig_argv) - len(args)]
        become_watcher_of([*launcher, *["-ppytest_torchguard"] * self._loaded_late, *args], self._environ)


def late_start(
    config: pytest.Config, settings: Settings, environ: Mapping[str, str], loaded_late: bool
) -> tuple[Start, StartingOver | None]:
    """For a run that began without a watcher: why it has none, and what can start it over, if anything."""
    starting_over, obstacle = StartingOver(config, environ, loaded_late), why_unwatchable(config, settings)
    if settings.rank:  # it may have met the others by now, and a launcher's rendezvous works only once
        obstacle = obstacle or f"marks were found late, and a rank can't start over. {starting_over.advice}"
    if not CAN_EXEC:  # this process would live on, with each file and port that an import has opened
        obstacle = obstacle or f"marks were found late, and pytest can't start over on Windows. {starting_over.advice}"
    is_possible = _KEY in vars(config)["workerinput"] if hasattr(config, "workerinput") else not obstacle
    unwatched = obstacle or "the plugin was loaded by pytest_plugins. Pass -p torchguard"
    return Start(unwatched=unwatched), starting_over if is_possible else None
