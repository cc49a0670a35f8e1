"""What the suite consists of, selected or not. The baseline needs it to tell a stale entry."""

import collections
from collections.abc import Generator

import pytest

from pytest_torchguard.model import function_key
from pytest_torchguard.policy.staleness import Suite


class CollectedTests:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._cases: dict[str, set[str]] = collections.defaultdict(set)
        self._members: dict[str, set[str]] = collections.defaultdict(set)
        self._incomplete = False

    @pytest.hookimpl(wrapper=True, trylast=True)  # inside --lf's filter
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._incomplete |= not report.passed
        for node in report.result if isinstance(collector, (pytest.File, pytest.Class)) else ():
            name = function_key(node.nodeid)
            self._members[collector.nodeid].add(name.rpartition("::")[2])
            if isinstance(node, pytest.Item):
                self._cases[name].add(node.nodeid)
        return report

    def suite(self) -> Suite:
        config = self._config
        asked = {(config.invocation_params.dir / arg).resolve() for arg in config.args}
        suite = {(config.rootpath / path).resolve() for path in config.getini("testpaths")}
        everything = config.rootpath.resolve() in asked or bool(suite and suite <= asked)
        narrowed = any(config.getoption(name, None) for name in ("lf", "ignore", "ignore_glob"))
        return Suite(
            cases={name: len(cases) for name, cases in self._cases.items()},
            members=dict(self._members),
            is_whole=everything and not narrowed and not self._incomplete,
        )
