"""Putting the run, and each xdist worker, under a watcher."""

import collections
import contextlib
import os
import shlex
import sys
import traceback
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_torchguard.blame.monitor import Monitor
from pytest_torchguard.model import Finding, Run
from pytest_torchguard.plugin.internals import extend_worker_exit_time, last_failed_file
from pytest_torchguard.plugin.replaying import Replaying
from pytest_torchguard.policy.settings import MarkOptions, Settings
from pytest_torchguard.policy.staleness import RunCoverage
from pytest_torchguard.shutdown.evidence import EvidenceCollector
from pytest_torchguard.shutdown.exit_hooks import install_exit_hooks
from pytest_torchguard.shutdown.launch import worker_command
from pytest_torchguard.shutdown.mailbox import ExitManifest, Mailbox, RunInfo
from pytest_torchguard.system import linux
from pytest_torchguard.system.faults import Faults

_SECONDS_TO_END_A_HANG = 15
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


def _run_info(config: pytest.Config, settings: Settings) -> RunInfo:
    cwd, junit = config.invocation_params.dir, config.getoption("xmlpath", None)
    return RunInfo(
        settings=settings,
        cwd=cwd,
        args=list(config.invocation_params.args),
        options=_plain_options(config),
        junit=cwd / Path(os.path.expandvars(junit)).expanduser() if junit else None,
        last_failed=last_failed_file(config),
    )


class WatcherLink:
    """What this pytest process tells its watcher. Without a watcher, every method does nothing."""

    def __init__(
        self, config: pytest.Config, settings: Settings, faults: Faults, mailbox: Mailbox | None, unwatched: str
    ) -> None:
        self._config = config
        self._settings = settings
        self._faults = faults
        self._mailbox = mailbox
        #: Why exit is not watched, or not in every process. Empty if it is.
        self.unwatched = unwatched
        #: The watcher's pid. It adopts the orphans of the tests.
        self.pid = os.getppid() if mailbox else None
        self._request = mailbox.last("request") if mailbox else None
        self._is_worker = hasattr(config, "workerinput")
        self._evidence: EvidenceCollector | None = None
        self._guarded: Mapping[pytest.Item, MarkOptions] = {}
        self._any_guarded_ran = False
        self._durations: dict[str, float] = collections.defaultdict(float)
        self._manifest: ExitManifest | None = None
        if self._request:
            config.pluginmanager.register(Replaying(self._request))
        elif mailbox and not self._is_worker:
            with contextlib.suppress(OSError):  # a full disk: the end of the run will tell
                mailbox.post("info", _run_info(config, settings))

    def watch_workers(self, specs: Sequence[Any]) -> None:
        if self._mailbox is None:
            return
        local = [spec for spec in specs if spec.popen and not spec.via]
        for spec in local:
            spec.python = f"{shlex.join(worker_command(self._mailbox))} {spec.python or shlex.quote(sys.executable)}"
        self.unwatched = "" if len(local) == len(specs) else "an xdist worker is remote"

    def gather_evidence(self, monitor: Monitor) -> None:
        if self._mailbox:
            self._evidence = EvidenceCollector(monitor)

    def set_guarded_tests(self, guarded: Mapping[pytest.Item, MarkOptions]) -> None:
        self._guarded = guarded

    def guarded_test_ran(self) -> None:
        self._any_guarded_ran = True

    def send_finding(self, finding: Finding) -> None:
        """The watcher needs it only if this process dies before `send_run`."""
        if self._mailbox and (self._settings.json or self._settings.html):
            with contextlib.suppress(OSError):
                self._mailbox.post("findings", finding)

    def send_run(self, run: Run, coverage: RunCoverage | None) -> None:
        if self._mailbox:
            self._mailbox.post("run", (run, coverage))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._evidence:
            self._durations[report.nodeid] += report.duration

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        if self._mailbox and self._any_guarded_ran:
            extend_worker_exit_time(self._config, self._settings.exit_timeout + _SECONDS_TO_END_A_HANG)
        result = yield
        # A worker can't know whether another has run a guarded test.
        if self._mailbox and (self._any_guarded_ran or self._request or (self._guarded and self._is_worker)):
            self._manifest = self._make_manifest(session)
        return result

    def _make_manifest(self, session: pytest.Session) -> ExitManifest:
        manifest = ExitManifest(0, self._settings.exit_timeout)
        if self._evidence:
            manifest.tests = dict(self._durations)
            manifest.files = list(dict.fromkeys(item.nodeid.partition("::")[0] for item in session.items))
            for item, options in self._guarded.items():
                if options.isolate and item.nodeid in manifest.tests:
                    manifest.isolated.append(item.nodeid)
                if rules := tuple(rule for rule in options.allow if rule.kind in ("exit", "*")):
                    manifest.allow[item.nodeid] = rules
            with self._faults.contained("exit"):
                self._evidence.add_to(manifest)
        return manifest

    def finish(self, status: int) -> None:
        if self._mailbox and self._manifest:
            self._manifest.status = 0 if self._is_worker else status & 0xFF
            with contextlib.suppress(OSError):
                sys.stdout.flush()  # after `pytest | head` this fails, and pytest will choose another status
                install_exit_hooks(self._mailbox, self._manifest)
