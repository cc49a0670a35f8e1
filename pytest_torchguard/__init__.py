"""Fail the PyTorch test that leaks, or that breaks interpreter exit.

The engine is `blame/scopes.py` and `blame/check.py`. Start reading there.

A replay or a guarded child imports this package before pytest does. The word PYTEST_DONT_REWRITE prevents a warning.
"""

TYPE_CHECKING = False  # `typing` is slow to import, and the watcher must start its signal detector first

__all__ = ["Finding", "LeakGuard", "State", "torchguard"]

pytest_plugins = ["pytest_torchguard.plugin.hooks"]

if TYPE_CHECKING:
    import pytest

    from pytest_torchguard.model import Finding, State
    from pytest_torchguard.plugin.leak_guard import LeakGuard

    torchguard: pytest.MarkDecorator
else:
    # Lazy, so that a run with the plugin off loads almost nothing, and the watcher no pytest.
    def __getattr__(name: str) -> object:
        if name == "torchguard":
            from pytest_torchguard.plugin.marks import decorator

            return decorator()
        if name in ("Finding", "State"):
            from pytest_torchguard import model

            return getattr(model, name)
        if name == "LeakGuard":
            from pytest_torchguard.plugin.leak_guard import LeakGuard

            return LeakGuard
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
