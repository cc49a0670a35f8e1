"""Checking a test or a wider fixture: in this process, in its children, and then the clean-up.

Most tests leave nothing, so the check's own modules are loaded only when one does.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.model import Finding
from pytest_torchguard.tracking.tracked import OwnerScope

if TYPE_CHECKING:
    from pytest_torchguard.blame.findings import Reported
    from pytest_torchguard.children.parent import Children


class Checks:
    def __init__(self, scopes: Scopes, children: Children | None) -> None:
        self._scopes = scopes
        self._context = scopes.context
        self._children = children
        self._seen_early: dict[OwnerScope, list[Reported]] = {}

    def is_needed(self, scope: OwnerScope) -> bool:
        return bool(scope.tracked or self._children or scope in self._seen_early)

    def _load(self, module: str) -> bool:
        """Import one of the engine's modules, even if a test has used up all descriptors. False after a fault."""
        lend_to, name = self._context.system.spare.lend_to, f"pytest_torchguard.blame.{module}"
        return bool(self._context.faults.attempt("blame", None, lend_to, importlib.import_module, name))

    def early(self, scope: OwnerScope, options: CheckOptions) -> None:
        """Before a wider fixture's teardown, which may end the scope's leak by chance."""
        if scope not in self._seen_early and self._context.alive(scope.tracked):
            # Already now, or the import would set off a collection.
            with self._context.clock.paused(), self._context.check_under_way():
                if self._load("check"):
                    from pytest_torchguard.blame.check import check_early

                    self._seen_early[scope] = check_early(self._scopes, scope, options)
        if self._children:
            self._children.ask(scope, options)

    def final(self, scope: OwnerScope, options: CheckOptions, inside: Sequence[Reported] = ()) -> list[Finding]:
        """`inside` is what `leak_guard` has found while the test ran."""
        early, reported = self._seen_early.pop(scope, []), list(inside)
        # A thread that has ended since the last poll may have started another.
        if early or self._context.alive(scope.tracked) or self._context.added:
            with self._context.clock.paused(), self._context.check_under_way():
                if self._load("check"):
                    from pytest_torchguard.blame.check import check

                    reported += check(self._scopes, scope, options, early)
        of_children = self._children.check(scope, options) if self._children else []
        findings = [each.finding for each in reported]
        if reported and self._context.options.cleanup and self._load("cleanup"):
            from pytest_torchguard.blame.cleanup import clean_up

            findings = clean_up(self._scopes, scope, reported)
        # What a child has shown from inside, such as a crash at its exit, says more than its status seen from here.
        shown = {sign for finding in of_children for sign in _signs_of(finding)}
        return [each for each in findings if shown.isdisjoint(_signs_of(each))] + of_children

    def again(self, scope: OwnerScope, options: CheckOptions) -> list[Finding]:
        """What is still there of a try that has failed. It then only warned, but its rerun has passed."""
        self._scopes.reopen(scope)
        findings = self.final(scope, options)
        self.close(scope)
        return [each.with_row("left by", "an earlier try, which failed") for each in findings]

    def explain(self, error: BaseException, stderr: str, *, with_leads: bool) -> list[str]:
        """Lines on the cause of a test's error, if leaks are known to cause it, and on what else may have."""
        if not self._load("causes"):
            return []
        from pytest_torchguard.blame.causes import causes_of

        with self._context.clock.paused():
            return self._context.faults.attempt("explanations", [], causes_of, error, stderr, self._scopes, with_leads)

    def close(self, scope: OwnerScope) -> None:
        self._seen_early.pop(scope, None)
        self._scopes.close(scope)


def _signs_of(finding: Finding) -> list[object]:
    """Two findings about a child are the same if they share one. We may know a rank only by its launcher."""
    signs: list[object] = [(finding.kind, process.pid) for process in finding.processes]
    return [*signs, finding.subject] if finding.kind == "exit" else signs
