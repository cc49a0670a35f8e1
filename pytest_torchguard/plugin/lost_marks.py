"""Marks that guard nothing. Light, because every pytest run imports it."""

import pytest


def refuse_lost_marks(collector: pytest.Module | pytest.Class, name: str, value: object) -> None:
    """`parameterized.expand` returns None. A mark above it takes that as its argument, and gets the test's name.

    `value` is a mark, or a class: pytest shows no plugin the members of a unittest class.
    """
    members = type.__dict__["__dict__"].__get__(value).items() if issubclass(type(value), type) else [(name, value)]
    for each, member in members:
        if _is_lost(member) and (
            collector.funcnamefilter(each) or collector.classnamefilter(each) or each.startswith("test")
        ):
            raise collector.CollectError(
                f"@torchguard guards no test on {each if member is value else f'{name}.{each}'}: the decorator below "
                "it returns no function.\nPut @torchguard directly above the `def`, or on the class or the module."
            )


def _is_lost(value: object) -> bool:
    if type(value) is not pytest.MarkDecorator or not value.args:
        return False
    below = value.args[-1]
    return not isinstance(below, str) if value.name == "torchguard" else _is_lost(below)


def warn_of_late_marks(session: pytest.Session) -> None:
    """For a run that has tracked nothing, in which a plugin's fixture has marked a test that was running already."""
    for item in session.items:
        if any(mark.name == "torchguard" and mark.kwargs.get("enabled", True) for mark in item.own_markers):
            message = (
                f"{item.nodeid} got its torchguard mark after collection, so no test was guarded. "
                "Put `from pytest_torchguard import torchguard` in a conftest.py."
            )
            session.config.issue_config_time_warning(pytest.PytestWarning(message), stacklevel=2)
            return
