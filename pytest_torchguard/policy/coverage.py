"""Whether the runs saw enough of an entry's owner to say that the entry is not needed, and if not, why."""

import collections
from collections.abc import Iterable, Sequence
from typing import get_args

from pytest_torchguard.model import SESSION, CaseResult, Coverage, case_key, file_of, first_few, function_key
from pytest_torchguard.policy.entries import ANYONE, Entry

_RANK = {result: rank for rank, result in enumerate(get_args(CaseResult))}
_WHY: dict[CaseResult, str] = {
    "not run": "ran in no report",
    "unguarded": "was not guarded",
    "skipped": "was skipped",
    "failed": "failed",
}


def combined_results(results: Iterable[tuple[str, CaseResult]]) -> dict[str, CaseResult]:
    """A pass makes up for another run's skip, but not for its failure, which may have come before the leak."""
    tests: dict[str, CaseResult] = {}
    for test, result in results:
        if _RANK[result] >= _RANK[tests.get(test, "not run")]:
            tests[test] = result
    return tests


def combined(parts: Sequence[Coverage]) -> Coverage:
    """That of xdist's workers, of ranks or of shards."""
    collected = {name for part in parts for name in part.collected}
    left_out = combined_results(each for part in parts for each in part.left_out.items())
    gone = {name for part in parts for name, is_gone in part.deleted.items() if is_gone}
    return Coverage(
        tests=combined_results(each for part in parts for each in part.tests.items()),
        collected=collected,
        left_out={name: result for name, result in left_out.items() if name not in collected or result == "failed"},
        selection="; ".join(sorted({part.selection for part in parts} - {""})),
        shard=next((part.shard for part in parts if part.shard), None),
        short_of_a_leg={test for part in parts for test in part.short_of_a_leg},
        fixtures={name for part in parts for name in part.fixtures},
        deleted={name: name in gone for part in parts for name in part.deleted},
    )


def uncollected(paths: Sequence[str]) -> str:
    names = ["the root folder" if path == "." else path for path in paths]
    return f"no report collected all of {first_few(names)}"


def name_in_source(entry: Entry) -> str:
    """What would have to be deleted for the entry to be stale, whichever tests run."""
    return entry.file if entry.owner == ANYONE else function_key(entry.owner)


class Covered:
    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._places = {test: place for place, test in enumerate(coverage.tests)}
        #: For each test function, its cases that passed.
        self.passed: dict[str, set[str]] = collections.defaultdict(set)
        #: The first thing that is lacking in each function, in each file, and under `ANYONE` in the whole suite.
        self._gaps = {} if coverage.tests else {ANYONE: "no test was collected"}
        self._functions = set()
        for test, result in coverage.tests.items():
            self._functions.add(function := function_key(test))
            if result == "passed":
                self.passed[function].add(test)
            if why := self._gap_of_case(test):
                self._add_gap(function, why)
        for name, result in coverage.left_out.items():
            self._add_gap(name, uncollected([name]) if result == "not run" else f"{name} {_WHY[result]}")

    def _gap_of_case(self, test: str) -> str:
        if (result := self._coverage.tests[test]) != "passed":
            return f"{test} {_WHY[result]}"
        return f"{test} is in a shard that one leg lacks" if test in self._coverage.short_of_a_leg else ""

    def _add_gap(self, name: str, why: str) -> None:
        for each in name, file_of(name), ANYONE:
            self._gaps.setdefault(each, why)

    def place_of(self, owner: str) -> tuple[list[str], int]:
        """Sorts owners as one whole run would come to them."""
        return file_of(owner).split("/"), self._places.get(case_key(owner), len(self._places))

    def has_seen(self, owner: str) -> bool:
        """Whether this test, case, fixture or file was there in some run."""
        coverage = self._coverage
        return any(owner in each for each in (coverage.tests, self._functions, coverage.fixtures, coverage.collected))

    def is_deleted(self, entry: Entry) -> bool:
        name = name_in_source(entry)
        return self._coverage.deleted.get(name, False) and not self.has_seen(name)

    def gap(self, entry: Entry) -> str:
        """Why the entry's owner did not run in full. Empty if it did."""
        coverage, owner = self._coverage, function_key(entry.owner)
        file = file_of(owner)
        if coverage.left_out.get(file) == "failed":
            return f"{file} failed to collect"
        if entry.owner != owner and entry.owner in coverage.tests:
            return self._gap_of_case(entry.owner)
        if owner in self._functions:
            return self._gaps.get(owner, "")
        if owner in (ANYONE, SESSION.name) or owner in coverage.collected:
            return self._gaps.get(ANYONE, "")
        if owner in coverage.deleted and owner not in coverage.fixtures:
            return self._gaps.get(file) or f"{owner} was in no run, and may still exist"
        # A fixture, whose leak can depend on any of its users. Or no run had this baseline, and so none has looked
        # for the owner in the source. It is gone if all that could have been or used it has passed without it.
        # Another file may import a fixture, so its own file is not enough when a shard is known to be missing.
        return self._gaps.get(file if file in coverage.collected and not coverage.short_of_a_leg else ANYONE, "")
