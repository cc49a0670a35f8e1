"""Reading and checking the settings."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_torchguard.plugin.options import flags_given, ini_value
from pytest_torchguard.policy.rules import BadInput, Rule, parse_rules, quoted
from pytest_torchguard.policy.settings import (
    Settings,
    check_own_files,
    parse_mebibytes,
    parse_path,
    parse_seconds,
    parse_switch,
)
from pytest_torchguard.system.ranks import WorldRank, this_rank


def read_settings(config: pytest.Config, options: argparse.Namespace) -> Settings:
    def flag(name: str) -> object:
        return getattr(options, f"torchguard_{name}", None)

    def place(name: str) -> str:
        return f"{config.inipath.name}: {name}" if config.inipath else name

    def number(name: str, parse: Callable[[object, str], float] = parse_seconds) -> float:
        value = ini_value(config, f"torchguard_{name}")
        return Settings._field_defaults[name] if value == "" else parse(value, place(f"torchguard_{name}"))

    def switch(name: str) -> bool:
        in_ini = parse_switch(ini_value(config, name) or False, place(name))
        return bool(getattr(options, name, None)) or in_ini

    def rules(name: str) -> tuple[Rule, ...]:
        value = ini_value(config, name)
        return parse_rules(map(str, value if isinstance(value, list) else [value]), place(name))

    def flag_path(name: str, *, written: bool = True) -> Path | None:
        value = flag(name)
        start = config.invocation_params.dir
        return None if value is None else parse_path(str(value), start, f"--torchguard-{name}", written)

    updating = bool(flag("update_baseline"))
    baseline = flag_path("baseline", written=updating)
    if baseline is None and (value := ini_value(config, "torchguard_baseline")):
        start = config.inipath.parent if config.inipath else config.invocation_params.dir
        baseline = parse_path(str(value).strip("'\""), start, place("torchguard_baseline"), updating)
    if updating and baseline is None:
        raise BadInput("--torchguard-update-baseline needs --torchguard-baseline=PATH or torchguard_baseline.")
    if any(rule.kind == "order" for rule in rules("torchguard_fail")):
        raise BadInput(f"{place('torchguard_fail')}: `order` only explains a test's result, and can't fail a run.")
    rank = this_rank()
    json, html = _of_rank(flag_path("json"), rank), _of_rank(flag_path("html"), rank)
    check_own_files({"the baseline": baseline, "--torchguard-json": json, "--torchguard-html": html})
    return Settings(
        root=config.rootpath,
        guard_all=switch("torchguard"),
        report_only=bool(flag("report_only")),
        strict=bool(flag("strict")) and not flag("report_only"),
        isolate=bool(flag("isolate")),
        children=switch("torchguard_children"),
        cleanup=switch("torchguard_cleanup"),
        bisect=switch("torchguard_bisect"),
        bisect_test=_nodeid(flag("bisect_test"), config),
        verbose=getattr(options, "verbose", 0) > 0,
        json=json,
        html=html,
        baseline=baseline,
        update_baseline=updating,
        allow=rules("torchguard_allow"),
        warn=rules("torchguard_warn"),
        fail=rules("torchguard_fail"),
        grace=number("grace"),
        exit_timeout=number("exit_timeout"),
        bisect_budget=number("bisect_budget"),
        stall=number("stall"),
        size_threshold=number("size_threshold", parse_mebibytes),
        rank=rank,
    )


def expects_guarded_tests(config: pytest.Config, settings: Settings) -> bool:
    """Whether the run has an option that does nothing without them."""
    rules = settings.allow or settings.warn or settings.fail
    switches = settings.guard_all or settings.children or settings.cleanup
    return bool(flags_given(config.option) or settings.baseline or rules or switches)


def _nodeid(given: object, config: pytest.Config) -> str:
    """pytest prints a test's path from the current folder, but a node id has it from the root folder."""
    if given is None:
        return ""
    file, separator, name = str(given).strip().partition("::")
    if not (file and name):
        raise BadInput(f"--torchguard-bisect-test: expected a test, as in test_a.py::test_fit, not {quoted(given)}.")
    path = Path(os.path.abspath(config.invocation_params.dir / file))
    is_inside = path.is_file() and path.is_relative_to(config.rootpath)
    return (path.relative_to(config.rootpath).as_posix() if is_inside else file) + separator + name


def _of_rank(path: Path | None, rank: WorldRank | None) -> Path | None:
    if path is None or rank is None or path.parent == Path("/dev"):  # all ranks can write to /dev/stdout
        return path
    return path.with_name(f"{path.stem}.rank{rank.number}{path.suffix}")


def temporary_folders(config: pytest.Config) -> list[str]:
    """The folder from --basetemp, if it was given. An xdist worker is given a subfolder of the one that all share."""
    given = getattr(config.option, "basetemp", None)
    if not given:
        return []
    folder = config.invocation_params.dir / given
    return [str(folder.parent if hasattr(config, "workerinput") else folder)]
