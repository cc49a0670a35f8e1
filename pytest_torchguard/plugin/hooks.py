"""The plugin that pytest loads. Until a run turns out to use it, it imports next to nothing."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, cast

import pytest

from pytest_torchguard.plugin import hookspecs, options
from pytest_torchguard.plugin.lost_marks import refuse_lost_marks, warn_of_late_marks
from pytest_torchguard.plugin.prescan import Sighting, marks_in_sight

if TYPE_CHECKING:
    from pytest_torchguard.plugin.activation import Activation
    from pytest_torchguard.plugin.leak_guard import LeakGuard
    from pytest_torchguard.plugin.startup import Start

_START: pytest.StashKey[Start | None] = pytest.StashKey()
_SIGHTING: pytest.StashKey[Sighting] = pytest.StashKey()
_ACTIVATION: pytest.StashKey[Activation] = pytest.StashKey()
_ENVIRON = dict(os.environ)
_MARK = (
    "torchguard(allow=(), reason=None, cpu_only=False, isolate=False, children=False, grace=None, enabled=True): "
    "fail this test if it leaves a resource behind."
)


def _is_off(config: pytest.Config) -> bool:
    return config.getoption("torchguard", None) is False


def _activate(config: pytest.Config) -> Activation:
    if _ACTIVATION not in config.stash:
        from pytest_torchguard.plugin.activation import Activation

        start, loaded_late = config.stash.get(_START, None), _START not in config.stash
        config.stash[_ACTIVATION] = Activation(config, start, _ENVIRON, loaded_late)
    return config.stash[_ACTIVATION]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add_options(parser)
    # pytest would rewrite the asserts of all our modules, in every run if it can't write bytecode.
    # This private API is used here, and not in `internals`, because it must come before that import.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("pytest_torchguard")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before capture and coverage start
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, Any, Any]:
    config, known = early_config, early_config.known_args_namespace
    config.stash[_START] = None
    if known.torchguard is not False:
        marks = config.stash[_SIGHTING] = Sighting.MARK if known.torchguard else marks_in_sight(config, known)
        if marks or "_PYTEST_TORCHGUARD_FOLDER" in os.environ or options.is_configured(config, known):
            from pytest_torchguard.plugin.startup import start

            config.stash[_START] = start(config, bool(marks))
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if (start := config.stash.get(_START, None)) and start.replaying:
        from pytest_torchguard.plugin.replaying import neutralise

        neutralise(config.option)
    status = yield
    if activation := config.stash.get(_ACTIVATION, None):
        activation.watcher.finish(int(status or 0))
        if activation.starting_over:
            activation.starting_over.if_session_was_ended()
    return status


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARK)
    if not _is_off(config) and (config.stash.get(_START, None) or options.is_configured(config, config.option)):
        _activate(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    if not _is_off(config):  # only the workers will see the marks
        _activate(config).watcher.watch_workers(specs)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    config = session.config
    expected = config.stash.get(_START, None) and _ACTIVATION in config.stash
    if expected and not config.pluginmanager.has_plugin("dsession"):
        config.stash[_ACTIVATION].start_tracking()


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: object) -> None:
    if (type(obj) is pytest.MarkDecorator or issubclass(type(obj), type)) and not _is_off(collector.config):
        refuse_lost_marks(collector, name, obj)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if not _is_off(config) and (_ACTIVATION in config.stash or any(map(_asks_for_guard, session.items))):
        marks_may_follow = config.stash.get(_SIGHTING, None) is not Sighting.ARGUMENT
        _activate(config).start_guard(session.items, marks_may_follow=marks_may_follow)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    activation = session.config.stash.get(_ACTIVATION, None)
    if session.testscollected and not (_is_off(session.config) or (activation and activation.has_marks)):
        warn_of_late_marks(session)


def _asks_for_guard(item: pytest.Item) -> bool:
    return bool(item.get_closest_marker("torchguard")) or "leak_guard" in getattr(item, "fixturenames", ())


@pytest.fixture
def leak_guard(request: pytest.FixtureRequest) -> LeakGuard:
    """Guards the test, and offers block(), assert_steady() and findings() for checks inside it."""
    from pytest_torchguard.plugin.internals import fixture_modules
    from pytest_torchguard.plugin.leak_guard import LeakGuard

    if fixture_modules(request.node, "leak_guard")[:1] not in ([], [__name__]):
        # The project has its own, in a plugin that was loaded before ours. We must not hide it.
        return cast("LeakGuard", request.getfixturevalue("leak_guard"))
    activation = request.config.stash.get(_ACTIVATION, None)
    guard = activation.guard if activation else None
    if not _is_off(request.config) and "leak_guard" not in request.node.fixturenames:
        if guard is None:
            pytest.fail("leak_guard was asked for too late. Name it as an argument of the test.", pytrace=False)
        guard.guard_running_test()
    return LeakGuard(guard)
