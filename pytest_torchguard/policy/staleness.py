"""Which baseline entries a run has shown to be no longer needed."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pytest_torchguard.model import Finding, Owner, Plain
from pytest_torchguard.policy.baseline import ANYONE, NO_FILE, Baseline, Entry, entry_for, owner_key
from pytest_torchguard.policy.policy import RECORDED, Policy


@dataclass
class RunCoverage:
    """How much of the suite a run covered. All names are without parameter ids."""

    #: For each test function, how many cases it has, selected or not.
    cases: dict[str, int] = field(default_factory=dict)
    #: The tests and classes in each file and class that was collected.
    members: dict[str, list[str]] = field(default_factory=dict)
    #: The node ids that were guarded and passed on their own account.
    passed: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    fixtures_judged: set[str] = field(default_factory=set)
    whole_suite_collected: bool = False

    def add_passed(self, nodeid: str) -> None:
        self.passed[owner_key(Owner("test", nodeid))].add(nodeid)

    def add_closing_news(self, news: Plain) -> None:
        self.fixtures_judged.update(news.get("fixtures", ()))
        if "cases" in news:
            self.cases, self.members = news["cases"], news["members"]
            self.whole_suite_collected = news["whole_suite"]

    def ran_in_full(self) -> set[str]:
        owners = {test for test, count in self.cases.items() if len(self.passed.get(test, ())) >= count}
        files_not_in_full = {test.partition("::")[0] for test in self.cases.keys() - owners}
        everything = self.whole_suite_collected and not files_not_in_full
        # What a fixture leaks can depend on any of its users.
        for fixture in self.fixtures_judged:
            file = fixture.partition("::")[0]
            if everything or (file in self.members and file not in files_not_in_full):
                owners.add(fixture)
        return owners | {ANYONE, "session", *self.members} if everything and owners else owners

    def has_vanished(self, entry: Entry, root: Path) -> bool:
        if entry.owner == ANYONE:
            ours = not entry.file.startswith((NO_FILE, "site-packages/", ".../", "<"))
            return ours and not (root / entry.file).exists()
        file, *names = entry.owner.split("::")
        if not names or file.startswith(("site-packages/", ".../")):
            return False
        if not (root / file).exists():
            return True
        if entry.owner in self.cases or entry.owner in self.fixtures_judged or "." in names[-1]:
            return False  # a dotted name is a doctest, which only some runs collect
        paths = ["::".join([file, *names[:depth]]) for depth in range(len(names))]
        missing = [name for path, name in zip(paths, names, strict=True) if name not in self.members.get(path, [name])]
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
        stale = [
            entry
            for entry in baseline.entries
            if entry.kind in checked
            and entry not in used
            and (entry.owner in ran or self.has_vanished(entry, settings.root))
        ]
        if not (settings.update_baseline and settings.baseline):
            return sorted(map(str, stale))
        new = [finding for finding in findings if finding.reason == RECORDED]
        # An entry for anyone makes those for single owners needless.
        baseline.update((entry_for(finding) for finding in new if finding.filled_at), stale)
        baseline.update([entry_for(finding) for finding in new if not baseline.matching(finding)], ())
        baseline.write(settings.baseline)
        return []
