"""The flags and ini options. Light, because every pytest run imports it."""

import argparse

import pytest

SWITCHES = {
    "report-only": "Report everything, and exit as pytest would without the plugin.",
    "strict": "Also fail on warnings, stale baseline entries and checks that were switched off.",
    "isolate": "Also judge each guarded test's exit alone, in a fresh interpreter.",
    "children": "Also guard inside the Python processes that guarded tests start.",
    "cleanup": "Undo each leak after its verdict, so that later tests start clean.",
    "update-baseline": "Rewrite the baseline file from this run.",
}
PATHS = {
    "json": "Write the JSON report.",
    "html": "Write the HTML report.",
    "baseline": "Accept the findings in this file.",
}
_BISECT = "After the run, search for the cause of each failure that depends on test order."
INI_VALUES = {
    "torchguard": "Guard every test (default: false).",
    "torchguard_children": "Also guard inside the Python processes that guarded tests start (default: false).",
    "torchguard_cleanup": "Undo each leak after its verdict (default: false).",
    "torchguard_bisect": _BISECT.removesuffix(".") + " (default: false).",
    "torchguard_baseline": "Accept the findings in this file.",
    "torchguard_grace": "Seconds to wait for what may still go away (default: 2).",
    "torchguard_exit_timeout": "Seconds that interpreter exit may take; 0 leaves it unwatched (default: 60).",
    "torchguard_bisect_budget": "Seconds of replays, for a bad exit and for test order; 0 is off (default: 300).",
    "torchguard_stall": "Seconds after which a running test has all stacks shown; 0 is off (default: 0).",
    "torchguard_size_threshold": "MiB of host memory, or of temporary files, that tests may leave (default: 64).",
}
INI_RULES = {
    "torchguard_allow": "Rules, one a line: accept these findings.",
    "torchguard_warn": "Rules, one a line: make these findings warnings.",
    "torchguard_fail": "Rules, one a line: make these notes and warnings fail.",
}


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("torchguard", "resource leaks and interpreter exit").addoption
    add("--torchguard", action="store_const", const=True, help="Guard every test.")
    add(
        "--no-torchguard",
        action="store_const",
        const=False,
        dest="torchguard",
        help="Guard none, even if marked.",
    )
    for name, text in SWITCHES.items():
        add(f"--torchguard-{name}", action="store_true", help=text)
    for name, text in PATHS.items():
        add(f"--torchguard-{name}", metavar="PATH", help=text)
    add("--torchguard-bisect", action="store_true", help=_BISECT)
    add("--torchguard-bisect-test", metavar="NODEID", help="The same for one test, also if it fails only when alone.")
    for name, text in INI_VALUES.items():
        parser.addini(name, text, default="")
    for name, text in INI_RULES.items():
        parser.addini(name, text, type="linelist")


def flags_given(options: argparse.Namespace) -> bool:
    values = (getattr(options, f"torchguard_{name.replace('-', '_')}", None) for name in (*SWITCHES, *PATHS))
    return any(value not in (None, False) for value in values)


def ini_value(config: pytest.Config, name: str) -> object:
    """An ini option as it was written. In a TOML table a number may be quoted or not."""
    try:
        return config.getini(name)
    except (TypeError, pytest.UsageError):
        from pytest_torchguard.plugin.internals import raw_ini_value

        return raw_ini_value(config, name)


def is_configured(config: pytest.Config, options: argparse.Namespace) -> bool:
    in_ini = (ini_value(config, name) not in ("", []) for name in (*INI_VALUES, *INI_RULES))
    turned_on = (getattr(options, f"torchguard{name}", None) for name in ("", "_bisect", "_bisect_test"))
    return any(value not in (None, False) for value in turned_on) or flags_given(options) or any(in_ini)
