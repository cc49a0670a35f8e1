"""Which baseline entries a run has shown to be no longer needed."""

import collections
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_torchguard.model import Finding, Owner
from pytest_torchguard.policy.baseline import Baseline
from pytest_torchguard.policy.entries import ANYONE, Entry, cache_entries, owner_entry, owner_key
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.shared_baseline import stale_in_every_rank, updating


@dataclass
class Suite:
    """What was collected, selected or not. All names are without parameter ids."""

    #: For each test function, how many cases it has.
    cases: dict[str, int] = field(default_factory=dict)
    #: The tests and classes in each file and class.
    members: dict[str, set[str]] = field(default_factory=dict)
    #: False if only a part of the project's tests was collected.
    is_whole: bool = False


@dataclass
class RunCoverage:
    """How much of the suite a run covered."""

    suite: Suite = field(default_factory=Suite)
    #: For each test function, the node ids that were guarded and passed on their own account.
    passed: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    fixtures_checked: set[str] = field(default_factory=set)

    def add_passed(self, nodeid: str) -> None:
        self.passed[owner_key(Owner("test", nodeid))].add(nodeid)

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
        file, *names = entry.owner.split("::")
        if not names or file.startswith(("site-packages/", ".../")):
            return False
        if not (root / file).exists():
            return not _is_installed(file)
        if entry.owner in self.suite.cases or entry.owner in self.fixtures_checked or "." in names[-1]:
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

    def reconcile(self, policy: Policy, findings: Iterable[Finding], kinds: Iterable[str]) -> list[str]:
        """Return the stale entries of these kinds, or under --torchguard-update-baseline, rewrite the file."""
        baseline, settings = policy.baseline or Baseline(), policy.settings
        findings, checked = list(findings), set(kinds) - settings.off
        used = {entry for finding in findings for entry in baseline.matching(finding)}
        ran = self.ran_in_full()
        judged = {
            entry
            for entry in baseline.entries
            if entry.kind in checked and (entry.owner in ran or self.has_vanished(entry, settings.root))
        }
        unneeded = list(judged - used)
        if settings.rank and settings.baseline:
            unneeded = stale_in_every_rank(unneeded, checked, settings.baseline, settings.rank)
        if not (settings.update_baseline and settings.baseline):
            return sorted(map(str, unneeded))
        with updating(settings.baseline) as latest:
            latest.update((), unneeded)
            _add(latest, [finding for finding in findings if finding.accepted_by in ("update", "baseline")])
        return []


def _add(baseline: Baseline, findings: list[Finding]) -> None:
    new = [finding for finding in findings if not baseline.accepts(finding)]
    # An entry for a cache makes those for single owners needless.
    baseline.update([entry for finding in new for entry in cache_entries(finding)], ())
    baseline.update([owner_entry(finding) for finding in new if not baseline.accepts(finding)], ())


def _is_installed(file: str) -> bool:
    """Whether `src/shards/io.py`, say, is missing only because the run uses the installed package."""
    parts = file.split("/")
    folders = [Path(folder) for folder in sys.path if folder.endswith("-packages")]
    return any(folder.joinpath(*parts[start:]).exists() for folder in folders for start in range(len(parts) - 1))
