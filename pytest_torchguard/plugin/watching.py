"""Putting the run, and each xdist worker, under a watcher."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.exit.recorder import EvidenceCollector, install_exit_hooks
from pytest_torchguard.exit.records import ExitManifest, FinishedRun
from pytest_torchguard.model import Finding, Run, Sample
from pytest_torchguard.plugin.internals import extend_worker_exit_time
from pytest_torchguard.plugin.invocation import files_of, run_info
from pytest_torchguard.plugin.own_stacks import OwnStacks
from pytest_torchguard.plugin.progress import ProgressLog
from pytest_torchguard.policy.settings import MarkOptions, Settings
from pytest_torchguard.system.faults import ExplainedFault, Faults
from pytest_torchguard.system.log import RECORDS_LOST, Mailbox
from pytest_torchguard.watcher.launch import worker_command

if TYPE_CHECKING:
    from pytest_torchguard.plugin.replaying import Replaying

_SECONDS_TO_END_A_HANG = 15
_STATUS_BITS = 0xFFFF_FFFF if sys.platform == "win32" else 0xFF


class WatcherLink:
    """What this pytest process tells its watcher. Without a watcher, every method does nothing."""

    def __init__(
        self, config: pytest.Config, settings: Settings, faults: Faults, mailbox: Mailbox | None, unwatched: str
    ) -> None:
        self._config = config
        self._settings = settings
        self._faults = faults
        self.mailbox = mailbox
        #: Why exit is not watched, or not in every process. Empty if it is.
        self.unwatched = unwatched
        #: The watcher's pid. On Linux it adopts the orphans of the tests.
        self.pid = os.getppid() if mailbox else None
        self._replaying: Replaying | None = None
        self._is_worker = hasattr(config, "workerinput")
        self._evidence: EvidenceCollector | None = None
        self._guarded: Mapping[pytest.Item, MarkOptions] = {}
        self._any_guarded_ran = False
        self._log: ProgressLog | None = None
        self._manifest: ExitManifest | None = None
        if mailbox and (request := mailbox.last("request")):
            from pytest_torchguard.plugin import replaying

            self._replaying = replaying.Replaying(request, mailbox)
            config.pluginmanager.register(self._replaying)
        self._send_info()
        config.add_cleanup(lambda: self._post("unconfigured", True))
        if settings.guard_all or settings.stall or settings.searches_order:
            self._start_log()
        if mailbox and settings.searches_order:
            from pytest_torchguard.plugin.order import OrderRecorder

            config.pluginmanager.register(OrderRecorder(config, mailbox, faults))

    def _send_info(self) -> None:
        if self.mailbox and not (self._replaying or self._is_worker):
            with self._faults.contained("exit"):
                self.mailbox.post("info", run_info(self._config, self._settings))

    def pytest_sessionstart(self) -> None:
        if "randomly_seed" in self._config.option:  # pytest-randomly may have been configured after us
            self._send_info()

    def _post(self, name: str, record: object) -> None:
        if self.mailbox:
            self.mailbox.try_to_post(name, record)

    def _start_log(self) -> None:
        """Not before it is known to be needed: a run in which nothing is guarded must stay as it is."""
        if self.mailbox is None or self._log:
            return
        with self._faults.contained("exit"):
            self._log = ProgressLog(self.mailbox)
            self._config.pluginmanager.register(self._log)
            if not self._replaying:
                stacks = OwnStacks(self._config, self.mailbox, self._log, self._settings, self._faults)
                self._config.pluginmanager.register(stacks)

    def watch_workers(self, specs: Sequence[Any]) -> None:
        if self.mailbox is None:
            return
        local = [spec for spec in specs if spec.popen and not spec.via]
        for spec in local:
            spec.python = f"{shlex.join(worker_command(self.mailbox))} {spec.python or shlex.quote(sys.executable)}"
        self.unwatched = "" if len(local) == len(specs) else "an xdist worker is remote"
        self._start_log()

    def gather_evidence(self, scopes: Scopes) -> None:
        if self.mailbox:
            self._evidence = EvidenceCollector(scopes)

    def set_guarded_tests(self, guarded: Mapping[pytest.Item, MarkOptions]) -> None:
        self._guarded = guarded
        if guarded:
            self._start_log()

    def guarded_test_ran(self) -> None:
        self._any_guarded_ran = True
        if self._log:
            self._log.guarded_test_ran()

    @property
    def will_judge_exit(self) -> bool:
        return self.mailbox is not None and self._any_guarded_ran

    @property
    def will_write_reports(self) -> bool:
        return self.will_judge_exit or (self.mailbox is not None and self._settings.searches_order)

    def send_finding(self, finding: Finding) -> None:
        """The watcher needs it only if this process dies before `send_run`."""
        self._post("findings", finding)

    def send_sample(self, sample: Sample) -> None:
        """As with `send_finding`."""
        self._post("samples", sample)

    def send_faults(self, faults: Faults) -> None:
        """As with `send_finding`."""
        self._post("faults", dict(faults))

    def send_run(self, run: Run) -> None:
        try:
            if self.mailbox:
                self.mailbox.post("run", FinishedRun(run, self.unwatched))
        except OSError:
            if self.mailbox and not self.mailbox.is_whole():
                raise ExplainedFault(RECORDS_LOST) from None
            raise

    def pytest_report_header(self) -> list[str]:
        unseen = self._settings.stall and self.unwatched
        return [f"torchguard: stalls can't be shown: {self.unwatched}"] if unseen else []

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        if self.unwatched and (self._settings.bisect_test or (self._settings.bisect and exitstatus)):
            terminalreporter.write_line(f"torchguard: test order can't be searched: {self.unwatched}")

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_after_the_summary(self) -> Generator[None, Any, Any]:
        result = yield
        if self.mailbox:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()  # a later os._exit() would lose the summary
                self._post("summarized", True)
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        if self.will_judge_exit:
            extend_worker_exit_time(self._config, self._settings.exit_timeout + _SECONDS_TO_END_A_HANG)
        result = yield
        # A worker can't know whether another has run a guarded test.
        if self.mailbox and (self._any_guarded_ran or self._replaying or (self._guarded and self._is_worker)):
            self._manifest = self._make_manifest(session)
        return result

    def _make_manifest(self, session: pytest.Session) -> ExitManifest:
        manifest = ExitManifest(0, self._settings.exit_timeout)
        if not self._config.pluginmanager.has_plugin("dsession"):  # xdist's controller only hears of tests
            manifest.files = files_of(session.items)
        if replaying := self._replaying:
            manifest.timeout = min(manifest.timeout, replaying.request.exit_timeout or manifest.timeout)
        if self._evidence:
            for item, options in self._guarded.items():
                if options.isolate:
                    manifest.isolated.append(item.nodeid)
                if options.allow and (rules := tuple(rule for rule in options.allow if rule.kind in ("exit", "*"))):
                    manifest.allow[item.nodeid] = rules
            with self._faults.contained("exit"):
                self._evidence.add_to(manifest)
        return manifest

    def finish(self, status: int) -> None:
        if self.mailbox and self._manifest:
            self._manifest.status = 0 if self._is_worker else status & _STATUS_BITS
            with contextlib.suppress(OSError):
                sys.stdout.flush()  # after `pytest | head` this fails, and pytest will choose another status
                install_exit_hooks(self.mailbox, self._manifest)
