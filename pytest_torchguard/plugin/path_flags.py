"""Refusing `--torchguard-json PATH`, with a space, wherever it can lose the configuration.

pytest looks for its ini file before it knows a plugin's options. It takes PATH for a test path once that file exists,
so the second run would differ from the first.
"""

import itertools
import os
import shlex
from pathlib import Path

import pytest

from pytest_torchguard.model import file_of
from pytest_torchguard.plugin.options import PATHS
from pytest_torchguard.policy.rules import BadInput

_CONFIGURATIONS = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def check_path_flags(config: pytest.Config) -> None:
    here, flags = config.invocation_params.dir, [f"--torchguard-{name}" for name in PATHS]
    args = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *config.invocation_params.args]
    for flag, value in itertools.pairwise(args):
        if flag in flags and not config.getoption("inifilename"):
            tests = [_absolute(here / file_of(arg)) for arg in config.getoption("file_or_dir") or ()]
            tests, folder = list(filter(Path.exists, tests)), _absolute(here / value).parent
            differing = _searched(tests or [here]) ^ _searched([*tests, folder])
            moves_ini = any((each / name).is_file() for each in differing for name in _CONFIGURATIONS)
            if moves_ini or not (config.inipath or folder.is_relative_to(here)):
                raise BadInput(
                    f"write {shlex.quote(f'{flag}={value}')}, with the `=`. Otherwise pytest takes that file for a "
                    "test path once it exists, and looks for its configuration in the wrong place."
                )


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _searched(paths: list[Path]) -> set[Path]:
    """The folders in which pytest looks, given these paths."""
    return set.intersection(*({path, *path.parents} for path in paths))
