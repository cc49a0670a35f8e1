"""Asking the project for its own state."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.kinds.state import KIND, StateTracker
from pytest_torchguard.model import State
from pytest_torchguard.plugin.prescan import files_of_run
from pytest_torchguard.policy.rules import BadInput, Rule, check_name, names_a_check

_HOOK = "pytest_torchguard_state"


def project_states(config: pytest.Config) -> list[State]:
    try:
        returned = [each for result in config.hook.pytest_torchguard_state() for each in _as_iterable(result)]
    except Exception as error:
        raise BadInput(f"{_HOOK}() raised {type(error).__name__}: {error}") from error
    states: dict[str, State] = {}
    for state in returned:
        if not isinstance(state, State):
            raise BadInput(f"{_HOOK}() must return a list of State(name, read, restore=None), not {state!r}.")
        if names_a_check(state.name, KIND.check_names()):
            raise BadInput(f"{_HOOK}(): {state.name!r} is the name of state that is watched already. Choose another.")
        if states.setdefault(state.name, state) != state:
            raise BadInput(f"{_HOOK}(): two states are named {state.name!r}.")
    return list(states.values())


def watch_states(scopes: Scopes, states: list[State]) -> None:
    if isinstance(tracker := scopes.trackers.get(KIND.name), StateTracker):
        for state in states:
            tracker.watch(state)


def _as_iterable(result: object) -> Iterable[object]:
    return result if isinstance(result, Iterable) and not isinstance(result, str) else [result]


def check_state_rules(config: pytest.Config, rules: Iterable[Rule], states: list[State]) -> None:
    """Refuse a misspelt `state:NAME`. Only now are the project's names known, and only those that this run loads."""
    for rule in dict.fromkeys(rule for rule in rules if rule.kind == KIND.name):
        names = [*KIND.check_names(), *(state.name for state in states)]
        if rule.name and not names_a_check(rule.name, names):
            start = rule.name.partition("*")[0]
            if not any(start in source for source in _sources_with_hook(config)):
                check_name(rule, names)


def _sources_with_hook(config: pytest.Config) -> Iterator[str]:
    """A state may be defined in a conftest that this run leaves out, or only where some package is installed."""
    loaded = (hook.function.__code__.co_filename for hook in config.hook.pytest_torchguard_state.get_hookimpls())
    whole_project = argparse.Namespace(file_or_dir=[str(config.rootpath)])
    for path in *loaded, *(path for path in files_of_run(config, whole_project) if path.endswith("conftest.py")):
        with contextlib.suppress(OSError):
            if _HOOK in (source := Path(path).read_text(errors="replace")):
                yield source
