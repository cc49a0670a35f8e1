"""The `torchguard` mark."""

import warnings

import pytest

from pytest_torchguard.plugin.internals import fixture_modules, running_config
from pytest_torchguard.policy.rules import BadInput, Rule, did_you_mean, parse_rules, quoted
from pytest_torchguard.policy.settings import MarkOptions, Settings, parse_seconds

_SWITCHES = ("cpu_only", "isolate", "children", "enabled")
_ARGUMENTS = ("allow", "reason", "grace", *_SWITCHES)
_PLAIN = MarkOptions()


def decorator() -> pytest.MarkDecorator:
    config = running_config()
    if config and not config.pluginmanager.has_plugin("pytest_torchguard.plugin.hooks"):
        message = "pytest-torchguard is not loaded, so marked tests run unguarded. Pass -p torchguard."
        warnings.warn(pytest.PytestWarning(message), stacklevel=3)
    return pytest.mark.torchguard


def uses_leak_guard(item: pytest.Item) -> bool:
    """False if the fixture by that name is the project's own."""
    if "leak_guard" not in getattr(item, "fixturenames", ()):
        return False
    return fixture_modules(item, "leak_guard")[:1] == ["pytest_torchguard.plugin.hooks"]


def read_marks(item: pytest.Item, settings: Settings) -> MarkOptions | None:
    """What the marks on a test, its class and its module say. None if it is not guarded."""
    marks = list(item.iter_markers_with_node("torchguard"))
    if not (marks or settings.guard_all or uses_leak_guard(item)):
        return None
    if not (marks or settings.isolate or settings.children):
        return _PLAIN
    allow: list[Rule] = []
    closest: dict[str, object] = {}
    for node, mark in marks:
        place = f"{node.nodeid or item.nodeid}: @torchguard"
        _check(mark, place)
        rules = mark.kwargs.get("allow") or ()
        allow += parse_rules([rules] if isinstance(rules, str) else rules, place, mark.kwargs.get("reason"))
        closest = {**mark.kwargs, **closest}
    if marks and not marks[0][1].kwargs.get("enabled", True):
        return None
    grace = closest.get("grace")
    return MarkOptions(
        allow=tuple(allow),
        grace=None if grace is None else parse_seconds(grace, item.nodeid),
        cpu_only=bool(closest.get("cpu_only")),
        isolate=bool(closest.get("isolate", settings.isolate)),
        children=bool(closest.get("children", settings.children)),
    )


def _check(mark: pytest.Mark, place: str) -> None:
    if mark.args:
        raise BadInput(f"{place} takes keyword arguments only. Did you mean allow={quoted(mark.args[0])}?")
    for name, value in mark.kwargs.items():
        if name not in _ARGUMENTS:
            raise BadInput(f"{place} has no argument {name!r}. {did_you_mean(name, _ARGUMENTS)}")
        if name in _SWITCHES and not isinstance(value, bool):
            raise BadInput(f"{place}: {name} must be True or False, not {quoted(value)}")
        if value is None:
            continue
        if name == "grace":
            parse_seconds(value, f"{place}: grace")
        if name == "reason" and not isinstance(value, str):
            raise BadInput(f"{place}: reason must be a string, not {quoted(value)}")
        rules = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
        if name == "allow" and not all(isinstance(rule, str) for rule in rules):
            raise BadInput(f"{place}: allow must be a rule such as 'thread:wandb-*', or a list, not {quoted(value)}")
