"""Which baseline entries a run has shown to be no longer needed."""

import collections
import re
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Finding, function_key
from pytest_torchguard.policy.baseline import Baseline
from pytest_torchguard.policy.entries import ANYONE, UNCOUNTED, Entry, case_key, items_of
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.shared_baseline import stale_in_every_rank, updating
from pytest_torchguard.policy.updating import update


@dataclass
class Suite:
    """What was collected, selected or not. All names are without parameter ids."""

    #: For each test function, how many cases it has.
    cases: dict[str, int] = field(default_factory=dict)
    #: The tests and classes in each file and class.
    members: dict[str, set[str]] = field(default_factory=dict)
    #: False if only a part of the project's tests was collected.
    is_whole: bool = False


class Reconciled(NamedTuple):
    stale: list[str]
    #: How many entries have no count.
    uncounted: int


@dataclass
class RunCoverage:
    """How much of the suite a run covered, and what it found there."""

    suite: Suite = field(default_factory=Suite)
    #: For each test function, the node ids that were guarded and passed on their own account.
    passed: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    fixtures_checked: set[str] = field(default_factory=set)
    #: Those of every check, also where a rerun or another worker has found the same.
    findings: list[Finding] = field(default_factory=list)

    def add_passed(self, nodeid: str) -> None:
        self.passed[function_key(nodeid)].add(nodeid)

    def ran_in_full(self) -> set[str]:
        owners = {test for test, count in self.suite.cases.items() if len(self.passed.get(test, ())) >= count}
        files_not_in_full = {test.partition("::")[0] for test in self.suite.cases.keys() - owners}
        everything = self.suite.is_whole and not files_not_in_full
        # What a fixture leaks can depend on any of its users.
        for fixture in self.fixtures_checked:
            file = fixture.partition("::")[0]
            if everything or (file in self.suite.members and file not in files_not_in_full):
                owners.add(fixture)
        return owners | {ANYONE, "session", *self.suite.members} if everything and owners else owners

    def has_vanished(self, entry: Entry, root: Path) -> bool:
        if entry.owner == ANYONE:
            return entry.in_project and not (root / entry.file).exists() and not _is_installed(entry.file)
        file, *names = (owner := function_key(entry.owner)).split("::")
        if not names or file.startswith(("site-packages/", ".../")):
            return False
        if not (root / file).exists():
            return not _is_installed(file)
        if owner in self.suite.cases or owner in self.fixtures_checked or "." in names[-1]:
            return False  # a dotted name is a doctest, which only some runs collect
        paths = ["::".join([file, *names[:depth]]) for depth in range(len(names))]
        members = self.suite.members
        missing = [name for path, name in zip(paths, names, strict=True) if name not in members.get(path, [name])]
        if missing in (["setUpClass"], ["setup_class"], ["setup_module"]):
            return False  # these may be inherited, or spelt in another way
        # Fixtures are not collected, so the file's text has the last word.
        name = re.escape(missing[0] if missing else names[-1])
        looked_at = bool(missing) or Path(file).name == "conftest.py"
        return looked_at and not re.search(rf"\b{name}\b", (root / file).read_text(errors="replace"))

    def reconcile(self, policy: Policy, kinds: Iterable[str]) -> Reconciled:
        """Judge the entries of these kinds. Under --torchguard-update-baseline, rewrite the file."""
        baseline, settings = policy.baseline or Baseline(), policy.settings
        items, checked = items_of(self.findings), set(kinds) - settings.off
        in_full = self.ran_in_full()
        ran = in_full | {case_key(nodeid) for cases in self.passed.values() for nodeid in cases if "[" in nodeid}

        def has_run(entry: Entry) -> bool:
            return entry.kind in checked and not ran.isdisjoint((entry.owner, function_key(entry.owner)))

        def seen_whole(entry: Entry) -> bool:
            # Another rank may have found more. Whoever fills a cache sees all of it.
            if entry.most == UNCOUNTED:
                return has_run(entry) or (entry.is_for_cache and entry.kind in checked)
            return has_run(entry) and not settings.rank

        used = {entry for item in items for entry in baseline.needed_by(item)}
        unused = (entry for entry in baseline.entries if entry.kind in checked and entry not in used)
        unneeded = [entry for entry in unused if has_run(entry) or self.has_vanished(entry, settings.root)]
        if settings.rank and settings.baseline:
            unneeded = stale_in_every_rank(unneeded, checked, settings.baseline, settings.rank)
        if not (settings.update_baseline and settings.baseline):
            return Reconciled(sorted(map(str, unneeded)), _uncounted(baseline, KINDS))
        with updating(settings.baseline) as latest:
            wanted = [item for item in items if item.finding.accepted_by in ("update", "baseline")]
            latest.update((), unneeded)
            update(latest, wanted, self.passed, in_full, seen_whole)
        return Reconciled([], _uncounted(latest, checked))


def _uncounted(baseline: Baseline, kinds: Container[str]) -> int:
    return sum(entry.most == UNCOUNTED and entry.kind in kinds for entry in baseline.entries)


def _is_installed(file: str) -> bool:
    """Whether `src/shards/io.py`, say, is missing only because the run uses the installed package."""
    parts = file.split("/")
    folders = [Path(folder) for folder in sys.path if folder.endswith("-packages")]
    return any(folder.joinpath(*parts[start:]).exists() for folder in folders for start in range(len(parts) - 1))
