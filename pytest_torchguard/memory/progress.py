"""The records from which a killed process's memory is reported. The test that was running is seldom the cause."""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from pytest_torchguard.memory.causes import Cause
from pytest_torchguard.model import Owner, in_bytes, printable
from pytest_torchguard.system.log import Mailbox

if TYPE_CHECKING:
    from pytest_torchguard.memory.counting import Counting

_TOTALS, _CAUSES, _FINISHED = "memory totals", "memory causes", "memory finished"
#: In bytes. A smaller change is not posted.
_STEP = 1 << 20
_SHOWN = 5


class _Totals(NamedTuple):
    in_use: int
    resident: int
    #: For each function whose total has changed: what it has kept, and in how many cases.
    changed: dict[str, tuple[int, int]]


class ProgressWriter:
    def __init__(self, mailbox: Mailbox | None, counting: "Counting") -> None:
        self._mailbox = mailbox
        self._counting = counting
        self._posted = counting.last

    def _post(self, name: str, record: object) -> None:
        if self._mailbox:
            self._mailbox.try_to_post(name, record)

    def post_totals(self) -> None:
        now, totals = self._counting.last, self._counting.totals
        if max(abs(now.in_use - self._posted.in_use), abs(now.resident - self._posted.resident)) >= _STEP:
            changed = {function: (totals.sizes[function], len(totals.cases[function])) for function in totals.changed}
            self._post(_TOTALS, _Totals(now.in_use, now.resident, changed))
            self._posted, totals.changed = now, set()

    def post_causes(self, causes: list[Cause]) -> None:
        self._post(_CAUSES, causes)

    def finish(self) -> None:
        self._post(_FINISHED, True)


def _unfinished(mailbox: Mailbox) -> list[Mailbox]:
    return [each for each in (mailbox, *mailbox.workers()) if not each.has(_FINISHED)]


def _functions(posted: list[_Totals]) -> dict[str, tuple[int, int]]:
    return {function: kept for each in posted for function, kept in each.changed.items()}


def causes_so_far(mailbox: Mailbox) -> Iterator[Cause]:
    """Those of the last search in each process that has not come to its end, by what was counted since."""
    for each in _unfinished(mailbox):
        kept, causes = _functions(each.read(_TOTALS)), each.last(_CAUSES) or ()
        per_function = collections.Counter(cause.function for cause in causes)
        for cause in (cause._replace(is_unconfirmed=True) for cause in causes):
            size, cases = kept.get(cause.function, (0, 0))
            if cause.sort != "held":
                yield cause
            elif per_function[cause.function] == 1 and cases > len(cause.shares) > 1 and size > cause.size * 1.1:
                # Its later cases have gone on in the same way. Only their number was posted, so these ids are made
                # up, and must differ from those of any other process.
                owners = (Owner("test", f"{cause.function}[{n} in {each.path}]") for n in range(cases))
                yield cause._replace(shares=dict.fromkeys(owners, size // cases))
            elif size > cause.size / 2:
                yield cause


def most_memory(mailbox: Mailbox) -> Iterator[str]:
    """The test functions and wider fixtures that had kept the most, in those processes."""
    sizes, cases, in_use, resident = collections.Counter[str](), collections.Counter[str](), 0, 0
    for each in _unfinished(mailbox):
        if posted := each.read(_TOTALS):
            in_use, resident = in_use + posted[-1].in_use, resident + posted[-1].resident
        for function, (size, count) in _functions(posted).items():
            sizes[function] += size
            cases[function] += count
    if resident:
        had = f"{in_bytes(resident)} in RAM, and {in_bytes(in_use)} in use"
        who = "the workers that did not finish" if mailbox.workers() else "pytest"
        yield f"torchguard: {who} had {had}. Tests and fixtures there had kept {in_bytes(sizes.total())}."
    for function, size in sizes.most_common(_SHOWN):
        rate = f" ({cases[function]} cases, {in_bytes(size / cases[function])} each)" if cases[function] > 1 else ""
        if size >= max(_STEP / 4, sizes.most_common(1)[0][1] / 20):
            yield printable(f"{in_bytes(size):>12}  {function}{rate}")
