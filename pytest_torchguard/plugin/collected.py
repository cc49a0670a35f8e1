"""What the suite consists of, selected or not. The baseline needs it to tell a stale entry, here or in a merge."""

import glob
import os
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_torchguard.masking import masked
from pytest_torchguard.model import CaseResult, Coverage


class CollectedTests:
    def __init__(self, config: pytest.Config) -> None:
        self._root = config.rootpath
        patterns = config.getini("testpaths")
        found = [path for each in patterns for path in glob.glob(each, root_dir=self._root, recursive=True)]
        self._suite = {Path(os.path.abspath(self._root / path)) for path in found} or {self._root}
        # With these, a folder or a file that looks empty may not be.
        self._hides_tests = any(config.getoption(name, None) for name in ("lf", "ignore_glob"))
        ignored = [Path(os.path.abspath(path)) for path in config.getoption("ignore", None) or ()]
        self._known = {
            self._name(path) for path in [*self._suite, *ignored] if path.exists() and self._is_in_suite(path)
        }
        self._items: list[pytest.Item] = []
        self._not_collected: dict[str, CaseResult] = {}
        self._has_collected = False
        chosen = ((flag, config.getoption(flag, None)) for flag in ("-k", "-m", "--deselect"))
        self._coverage = Coverage(selection=masked(" ".join(f"{flag} {value}" for flag, value in chosen if value)))
        shard = config.getoption("--group", None), config.getoption("--splits", None)  # pytest-split's
        if all(type(each) is int for each in shard):
            self._coverage.shard = shard

    def _name(self, path: Path) -> str:
        return (path.relative_to(self._root) if path.is_relative_to(self._root) else path).as_posix()

    def _is_in_suite(self, path: Path) -> bool:
        return not self._suite.isdisjoint([path, *path.parents])

    def _name_of(self, node: pytest.Collector) -> str:
        return self._name(node.path) if isinstance(node, pytest.Directory) else node.nodeid

    @pytest.hookimpl(wrapper=True, trylast=True)  # inside --lf's filter
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            return report
        name, is_folder = self._name_of(collector), isinstance(collector, pytest.Directory)
        if not report.passed:
            self._not_collected[name] = "failed" if report.failed else "skipped"
        elif not (self._hides_tests and (is_folder or not report.result)):
            self._coverage.collected.add(name)
        # On its way to a path that it was given, pytest lists each folder. So it also shows what it leaves out.
        for node in report.result:
            if isinstance(node, pytest.Item):
                self._items.append(node)
            elif not is_folder or self._is_in_suite(node.path):
                self._known.add(self._name_of(node))
        return report

    def pytest_collection_finish(self) -> None:
        """No earlier, because plugins change node ids."""
        self._coverage.tests.update((item.nodeid, "not run") for item in self._items)
        self._items, self._has_collected = [], True

    def coverage(self, fixtures: set[str]) -> Coverage | None:
        """As yet without the tests' results. None in xdist's controller, which collects nothing."""
        if not self._has_collected:
            return None
        coverage = self._coverage
        coverage.collected -= self._not_collected.keys()  # a file can have two collectors, such as one for doctests
        coverage.left_out = dict.fromkeys(sorted(self._known - coverage.collected), "not run")
        coverage.left_out |= self._not_collected
        coverage.fixtures = fixtures
        return coverage
