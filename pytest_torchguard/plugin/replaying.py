"""pytest's side of a replay: how to start one like this run, and inside it, running just the tests asked for."""

import argparse
import os
import subprocess
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_torchguard.model import JUnitFile
from pytest_torchguard.plugin.internals import last_failed_file, positional_arguments
from pytest_torchguard.plugin.progress import reason_and_text
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.shutdown.mailbox import ReplayRequest, RunInfo, without_group

#: Options that select tests, spread them or write reports, which a command to reproduce leaves out.
_LEFT_OUT = (
    *("-k", "-m", "-n", "--deselect", "--numprocesses", "--maxprocesses", "--dist", "--tx", "--maxfail"),
    *("--junitxml", "--junit-xml", "--basetemp", "--html", "--report-log", "--splits", "--group"),
    *("--cov", "--cov-report", "--cov-fail-under", "--pdb", "--trace", "--pyargs", "--cache-clear"),
    *("--random-order", "--random-order-seed", "--random-order-bucket", "--randomly-seed"),
    *("--lf", "--last-failed", "--ff", "--failed-first", "--nf", "--sw", "--stepwise"),
    *("--torchguard", "--torchguard-json", "--torchguard-html", "--torchguard-baseline", "--torchguard-isolate"),
    *("--torchguard-update-baseline", "--torchguard-report-only", "--torchguard-strict"),
)
#: The values that options have inside a replay, so that it writes nothing of the user's.
_NEUTRAL: dict[str, object] = {
    # pytest
    **dict.fromkeys(("xmlpath", "basetemp", "pastebin", "debug")),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "usepdb", "trace"), False),
    "maxfail": 0,
    "continue_on_collection_errors": True,
    # pytest-xdist, pytest-cov
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "no_cov": True,
    # pytest-html, pytest-reportlog, pytest-json-report, allure, pytest-split
    **dict.fromkeys(("htmlpath", "report_log", "json_report", "allure_report_dir", "store_durations")),
}


def run_info(config: pytest.Config, settings: Settings) -> RunInfo:
    return RunInfo(
        settings=settings,
        cwd=config.invocation_params.dir,
        launcher=_launcher(config.invocation_params.dir),
        args=list(config.invocation_params.args),
        options=_plain_options(config),
        ini_file=config.inipath,
        junit=_junit_file(config),
        last_failed=last_failed_file(config),
    )


def _launcher(cwd: Path) -> list[str]:
    """`python -m pytest` can import from the current folder and `pytest` can't, so a replay must start the same way."""
    main = sys.modules["__main__"]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if spec := getattr(main, "__spec__", None):
        return [*flags, "-m", spec.name.removesuffix(".__main__")]
    script = cwd / getattr(main, "__file__", "")
    return [*flags, str(script)] if script.is_file() else [*flags, "-m", "pytest"]


def _plain_options(config: pytest.Config) -> list[str]:
    kept, keeping, targets = [], True, positional_arguments(config)
    for index, argument in enumerate(config.invocation_params.args):
        if argument.startswith("-") and not argument[1:].isdigit():  # else it is the last option's value
            keeping = (argument.partition("=")[0] if argument.startswith("--") else argument[:2]) not in _LEFT_OUT
        if keeping and index not in targets:
            kept.append(argument)
    return ["--randomly-dont-reorganize", *kept] if config.pluginmanager.has_plugin("randomly") else kept


def _junit_file(config: pytest.Config) -> JUnitFile | None:
    if not (given := config.getoption("xmlpath", None)):
        return None
    path = config.invocation_params.dir / Path(os.path.expandvars(given)).expanduser()
    old_mtime = path.stat().st_mtime_ns if path.exists() else None
    return JUnitFile(path, config.getoption("junitprefix") or "", config.getini("junit_suite_name"), old_mtime)


def neutralise(options: argparse.Namespace) -> None:
    vars(options).update((name, value) for name, value in _NEUTRAL.items() if hasattr(options, name))
    options.log_file = "/dev/null"


def settings_for_replay(settings: Settings) -> Settings:
    """A leak fails no test here, so a test that fails has not run to its end."""
    return settings._replace(json=None, html=None, baseline=None, update_baseline=False, report_only=True, stall=0)


class Replaying:
    def __init__(self, request: ReplayRequest) -> None:
        self.request = request
        #: The files in which tests were found.
        self.files: list[str] = []
        #: The files and folders that failed or were skipped, each with the reason.
        self.uncollected: dict[str, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        if self.request.files is not None:
            session.config.args = [str(session.config.rootpath / file) for file in self.request.files]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.uncollected[report.nodeid.partition("::")[0]] = reason_and_text(report)[0]

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # after every plugin that shuffles or shards
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        collected = {item.nodeid: item for item in items}
        result = yield
        self.files = files_of([*collected.values(), *items])
        found = (collected.get(test) or collected.get(without_group(test)) for test in self.request.tests)
        items[:] = [item for item in found if item]
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        if self.request.status is not None:
            session.exitstatus = self.request.status
        return result


def files_of(items: list[pytest.Item]) -> list[str]:
    return list(dict.fromkeys(item.nodeid.partition("::")[0] for item in items))
