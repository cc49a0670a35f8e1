"""A mark that lands on no test. Light, because every pytest run imports it.

`parameterized.expand` defines the cases beside the function, and returns None. A mark above it takes that for its
argument, and is itself stored under the test's name.
"""

import pytest


def refuse_lost_marks(collector: pytest.Module | pytest.Class, name: str, value: object) -> None:
    """`value` is a mark, or a class. pytest shows no plugin the members of a unittest class, so they are read here."""
    members = type.__dict__["__dict__"].__get__(value).items() if issubclass(type(value), type) else [(name, value)]
    for each, member in members:
        if _is_lost(member) and (collector.funcnamefilter(each) or collector.classnamefilter(each) or "test" in each):
            raise collector.CollectError(
                f"@torchguard guards no test on {each if member is value else f'{name}.{each}'}: the decorator below "
                "it returns no function.\nPut @torchguard directly above the `def`, or on the class or the module."
            )


def _is_lost(value: object) -> bool:
    if type(value) is not pytest.MarkDecorator or not value.args:
        return False
    below = value.args[-1]
    return not isinstance(below, str) if value.name == "torchguard" else _is_lost(below)
