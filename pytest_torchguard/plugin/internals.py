"""Every private API of pytest, pluggy and xdist that we use. `tests/plugin/test_internals.py` pins each."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from _pytest.fixtures import FixtureDef as FixtureDef  # public only since pytest 8.1
from _pytest.logging import caplog_records_key

from pytest_torchguard.system.patching import Patches


def running_config() -> pytest.Config | None:
    return getattr(pytest.mark, "_config", None)


def raw_ini_value(config: pytest.Config, name: str) -> object:
    values: Any = getattr(config, "_inicfg", None) or getattr(config, "inicfg", {})
    return getattr(values[name], "value", values[name])


def fixture_holdings(fixture: Any) -> list[object]:
    """A fixture's value and finalizers. A yield fixture's finalizer holds its locals."""
    return [fixture.cached_result, *getattr(fixture, "_finalizers", ())]


def cached_value(fixture: Any) -> list[object]:
    """A list with the fixture's value, or an empty one if it is not set up."""
    return list((fixture.cached_result or ())[:1])


def fixtures_used(item: pytest.Item) -> list[str]:
    """It includes those asked for by `getfixturevalue`."""
    return getattr(getattr(item, "_request", None), "fixturenames", None) or getattr(item, "fixturenames", [])


def fixture_behind(item: pytest.Item | None, name: str) -> object:
    """The definition that gave the test this argument. Several fixtures can have one name."""
    return getattr(getattr(item, "_request", None), "_fixture_defs", {}).get(name)


def tear_down_to(session: pytest.Session, kept: Any) -> None:
    """All that does not belong to this node or to one above it. With None, everything."""
    session._setupstate.teardown_exact(kept)


def instance_of(item: pytest.Item) -> object:
    """`item.instance`, without making a new one."""
    return vars(item).get("_instance", getattr(vars(item).get("_obj"), "__self__", None))


def kept_by_item(item: pytest.Item) -> list[object]:
    """Its captured output and its properties, and its arguments until it has finished."""
    return list(filter(None, map(vars(item).get, ("_report_sections", "user_properties", "funcargs"))))


def forget_instance(item: pytest.Item) -> None:
    """pytest does the same for a unittest class, and makes a new instance if one is needed."""
    vars(item).pop("_instance", None)
    vars(item)["_obj"] = None


def captured_log_records(item: pytest.Item) -> list[list[Any]]:
    return list(item.stash.get(caplog_records_key, {}).values())


def recorded_warnings() -> list[warnings.WarningMessage]:
    """Those of the running test. pytest has them in a local variable, whose `append` stands in for showing one."""
    records = getattr(vars(warnings).get("_showwarnmsg_impl"), "__self__", None)
    if getattr(sys.flags, "context_aware_warnings", False):  # as on a free-threaded 3.14 (cpython Lib/_py_warnings.py)
        records = vars(warnings)["_get_context"]().log
    return list(records) if isinstance(records, list) else []


def fixture_modules(item: pytest.Item, name: str) -> list[str]:
    """The modules of the fixtures by this name that the test can see, the first to be registered first.

    A fixture hides those before it, unless it asks for its own name. Hidden ones are left out.
    """
    modules: list[str] = []
    for definition in getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).get(name, ()):
        module = getattr(definition.func, "__module__", "")
        passes_on = name in definition.argnames or module.startswith("pytest_torchguard.")
        modules = [*modules, module] if passes_on else [module]
    return modules


def watch_error_catchers(patches: Patches, replaced: Callable[[str], None]) -> None:
    """Before 8.4, pytest sets its own hooks for ignored errors anew in each phase of a test.

    It does that in these classes (pytest src/_pytest/unraisableexception.py, threadexception.py).
    """
    for module, name, hook in (
        ("_pytest.unraisableexception", "catch_unraisable_exception", "unraisablehook"),
        ("_pytest.threadexception", "catch_threading_exception", "excepthook"),
    ):
        catcher = getattr(sys.modules.get(module), name, None)
        patches.after("teardown", catcher, "__enter__", lambda *args, hook=hook: replaced(hook))


def watch_expected_errors(patches: Patches, caught: Callable[..., None]) -> None:
    # `pytest.raises` calls this as it catches its error (pytest src/_pytest/raises.py).
    patches.before("process", pytest.ExceptionInfo, "fill_unfilled", caught)


def stderr_capture(config: pytest.Config) -> Any:
    """What captures descriptor 2 in its `tmpfile`, and empties that in `snap` (pytest src/_pytest/capture.py)."""
    capture = getattr(
        getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", None), "err", None
    )
    return capture if hasattr(capture, "targetfd") else None


def say_no_more(config: pytest.Config, last_line: str) -> None:
    """Whatever is written to the terminal after this line is dropped."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        writer = config.get_terminal_writer()
        writer.write(f"{last_line}\n", flush=True)
        writer._file = io.StringIO()


def last_failed_file(config: pytest.Config) -> Path | None:
    folder: Path | None = getattr(getattr(config, "cache", None), "_cachedir", None)
    return folder and folder / "v/cache/lastfailed"


class _Argument(str):
    """An object of its own, even if another argument has the same text."""


def positional_arguments(config: pytest.Config) -> set[int]:
    """Their places in the command line. Only the parser knows that in `--rootdir . .` the second dot is one."""
    arguments = [_Argument(argument) for argument in config.invocation_params.args]
    with contextlib.suppress(pytest.UsageError):  # a required option is in `addopts`
        known, unknown = config._parser.parse_known_and_unknown_args(arguments)
        found = {id(argument) for argument in (*known.file_or_dir, *unknown)}
        return {index for index, argument in enumerate(arguments) if id(argument) in found}
    return {index for index, argument in enumerate(arguments) if argument in config.option.file_or_dir}


def before_timeout_fires(patches: Patches, observer: Callable[[], None]) -> None:
    """pytest-timeout has hooks for setting its timer, but none for when the timer goes off."""
    module: Any = sys.modules.get("pytest_timeout")

    def notify(*args: object, **kwargs: object) -> None:
        if not module.is_debugging():  # then it lets the test go on
            observer()

    # Its handler and its timer look these up by their global names (pytest-timeout pytest_timeout.py).
    for name in "timeout_sigalrm", "timeout_timer":
        patches.before("stacks", module, name, notify)


def extend_worker_exit_time(config: pytest.Config, seconds: float) -> None:
    """xdist kills a worker 10 s into its exit, and reads no status."""
    nodes = getattr(config.pluginmanager.get_plugin("dsession"), "nodemanager", None)
    if nodes is not None:
        nodes.EXIT_TIMEOUT = seconds  # `teardown_nodes` reads it (pytest-xdist src/xdist/workermanage.py)


def let_reports_leave_the_fork(patches: Patches) -> None:
    """pytest-forked 1.7.5 can't send a report of pytest 9.2, whose node id is an object. The verdict would be lost."""

    def use_plain_id(fields: dict[str, object], report: pytest.TestReport) -> None:
        if fields.pop("_id", None) is not None:
            fields["nodeid"] = report.nodeid

    # It copies the report's `__dict__` for `marshal` (pytest-forked src/pytest_forked/__init__.py).
    patches.after("forked tests", sys.modules.get("pytest_forked"), "serialize_report", use_plain_id)


class ReportGate:
    """Holds a passed report back until the verdict, so that a leak is one FAILED and not an ERROR too.

    No hook can cancel a call, and owning `pytest_runtest_protocol` would break pytest-rerunfailures.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.held: pytest.TestReport | None = None
        self._call: tuple[object, ...] | None = None
        hook: Any = config.hook.pytest_runtest_logreport
        execute: Any = getattr(hook, "_hookexec", None)
        self._execute = execute

        def gate(name: str, plugins: object, arguments: dict[str, object], first_result: bool) -> object:
            if arguments["report"] is not self.held:
                return execute(name, plugins, arguments, first_result)
            self._call = name, plugins, arguments, first_result
            return []

        # A hook's caller runs each call through this attribute (pluggy src/pluggy/_hooks.py).
        if execute:
            hook._hookexec = gate
            config.add_cleanup(lambda: setattr(hook, "_hookexec", execute))

    def hold(self, report: pytest.TestReport) -> None:
        if self._call:
            self.release()
        if self._execute:
            self.held = report

    def release(self) -> None:
        call, self._call, self.held = self._call, None, None
        if call:
            self._execute(*call)
