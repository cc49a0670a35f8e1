"""How this run was started, so that a replay or the user can start one like it."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pytest_torchguard.model import JUnitFile, file_of
from pytest_torchguard.plugin.internals import last_failed_file, positional_arguments
from pytest_torchguard.policy.settings import RunInfo, Settings

BEGAN = time.time()
#: Options that select tests, spread them or shape the output, which a command to reproduce leaves out.
_LEFT_OUT = (
    *("-k", "-m", "-n", "--deselect", "--numprocesses", "--maxprocesses", "--dist", "--tx"),
    *("--exitfirst", "--maxfail", "--quiet", "--verbose", "--tb", "-r", "--color", "--durations", "--no-header"),
    *("--junitxml", "--junit-xml", "--basetemp", "--html", "--report-log", "--splits", "--group"),
    *("--cov", "--cov-report", "--cov-fail-under", "--pdb", "--trace", "--pyargs", "--cache-clear"),
    *("--random-order", "--random-order-seed", "--random-order-bucket", "--randomly-seed"),
    *("--lf", "--last-failed", "--ff", "--failed-first", "--nf", "--sw", "--stepwise"),
    *("--torchguard", "--torchguard-json", "--torchguard-html", "--torchguard-baseline", "--torchguard-isolate"),
    *("--torchguard-update-baseline", "--torchguard-report-only", "--torchguard-strict"),
    *("--torchguard-bisect", "--torchguard-bisect-test"),
)
#: A command can't leave out what is in `addopts`. These arguments undo the options that begin with these words.
_UNDOING = {
    "-n0": ("-n", "--numprocesses"),
    "--maxfail=0": ("-x", "--exitfirst", "--maxfail"),
    "--random-order-bucket=none": ("--random-order",),
}


def run_info(config: pytest.Config, settings: Settings) -> RunInfo:
    return RunInfo(
        settings=settings,
        cwd=config.invocation_params.dir,
        launcher=_launcher(config.invocation_params.dir),
        args=list(config.invocation_params.args),
        options=_plain_options(config),
        seeds=_seeds(config, "randomly_seed", "random_order_seed"),
        ini_file=config.inipath,
        junit=_junit_file(config),
        last_failed=last_failed_file(config),
        began=BEGAN,
    )


def _launcher(cwd: Path) -> list[str]:
    """`python -m pytest` can import from the current folder and `pytest` can't, so a replay must start the same way."""
    main = sys.modules["__main__"]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    spec, script = getattr(main, "__spec__", None), cwd / getattr(main, "__file__", "")
    if spec and spec.name != "__main__":
        return [*flags, "-m", spec.name.removesuffix(".__main__")]
    if spec:  # a zip file with a `__main__.py`, as Windows' pytest.exe is
        script = script.parent
    return [*flags, str(script)] if script.is_file() else [*flags, "-m", "pytest"]


def _plain_options(config: pytest.Config) -> list[str]:
    kept, keeping, targets = [], True, positional_arguments(config)
    for index, argument in enumerate(config.invocation_params.args):
        if argument.startswith("-") and not argument[1:].isdigit():  # else it is the last option's value
            keeping = (argument.partition("=")[0] if argument.startswith("--") else argument[:2]) not in _LEFT_OUT
        if keeping and index not in targets:
            is_bundle = re.fullmatch("-[qvxsl]+", argument)  # as in -xvs, of which only -s changes what tests see
            kept += ["-s"] * ("s" in argument) if is_bundle else [argument]
    added = [*config.getini("addopts"), *os.environ.get("PYTEST_ADDOPTS", "").split()]
    undoing = [argument for argument, starts in _UNDOING.items() if any(each.startswith(starts) for each in added)]
    seed = _seeds(config, "randomly_seed")  # it also seeds each test
    return [*(["--randomly-dont-reorganize", *seed] if seed else []), *undoing, *kept]


def _seeds(config: pytest.Config, *names: str) -> list[str]:
    return [f"--{name.replace('_', '-')}={config.getoption(name)}" for name in names if name in config.option]


def _junit_file(config: pytest.Config) -> JUnitFile | None:
    if not (given := config.getoption("xmlpath", None)):
        return None
    path = config.invocation_params.dir / Path(os.path.expandvars(given)).expanduser()
    old_mtime = path.stat().st_mtime_ns if path.exists() else None
    return JUnitFile(path, config.getoption("junitprefix") or "", config.getini("junit_suite_name"), old_mtime)


def files_of(items: list[pytest.Item]) -> list[str]:
    return list(dict.fromkeys(file_of(item.nodeid) for item in items))
