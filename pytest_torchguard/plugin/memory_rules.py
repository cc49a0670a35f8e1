"""Host memory under `torchguard_fail`. A test can fail only before its report goes out, so it is searched at once."""

from collections.abc import Callable

from pytest_torchguard.blame.findings import Reported
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.heap.walk import reached
from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.memory.notes import to_notes
from pytest_torchguard.model import Owner, under_rules
from pytest_torchguard.plugin.memory import MemoryWatch
from pytest_torchguard.policy.settings import MarkOptions


class EnforcedMemory(MemoryWatch):
    def check_test(self, owner: Owner, marks: MarkOptions, options: Callable[[], CheckOptions]) -> list[Reported]:
        super().check_test(owner, marks, options)
        return self._failing(owner, marks, self._causes(owner, options().runner.drop))

    def begin_block(self, owner: Owner, marks: MarkOptions) -> Callable[[], list[Reported]]:
        before = {(cause.sort, cause.key): cause.size for cause in self._causes(owner)}

        def check() -> list[Reported]:
            grown = [(each, each.size - before.get((each.sort, each.key), 0)) for each in self._causes(owner)]
            causes = [cause._replace(shares={owner: size}) for cause, size in grown if size > 0]
            return self._failing(owner, marks, causes)

        return check

    def _causes(self, owner: Owner, drop: Callable[[], None] | None = None) -> list[Cause]:
        growth = self._growth

        def search() -> list[Cause]:
            if not growth.has_kept_much(gain := growth.counting.totals.of(owner)):
                return []
            self._let_go(drop)
            growth.search_in_full(gain)
            # A fixture may have a global too, and empty it in its teardown.
            holders = [holder for holder in growth.holders.known.values() if gain in holder.shares]
            in_fixtures = reached(self._of_fixtures(), [holder.handle for holder in holders])
            meant = {holder.key for holder in holders if holder.handle in in_fixtures}
            found = (each for each in (*growth.found(), *growth.not_found()) if each.key not in meant)
            return [each._replace(shares={owner: each.shares[owner]}) for each in found if owner in each.shares]

        return self._searching([], search)

    def _failing(self, owner: Owner, marks: MarkOptions, causes: list[Cause]) -> list[Reported]:
        """What no rule makes fail waits for the end of the run, as it may still be given back."""
        notes = to_notes(causes, self._settings) if owner not in self._reported else []
        ruled = (under_rules(note, self._settings.rules(marks.allow)) for note in notes if note.owner == owner)
        failing = [Reported(each, []) for each in ruled if each.severity == "fail"]
        self._reported.update(each.finding.owner for each in failing)
        return failing
