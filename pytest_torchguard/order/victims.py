"""The tests whose result is to be explained, each with what had happened in its process before it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pytest_torchguard.model import Owner, ProcessEnd, file_of, without_group
from pytest_torchguard.order.endings import HANGS, IS_SKIPPED, PASSES, ending_of, ending_of_unfinished
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.log import Mailbox


class Imported(NamedTuple):
    """Each process that runs tests posts this as `imported`, once it has collected them."""

    #: In the order of their import, which shuffling does not change. Also those of which no test is to run.
    files: list[str]
    #: How long it took to start and to collect.
    seconds: float


class History(NamedTuple):
    """What one process has done."""

    imported: Imported
    #: The seconds of each test, in the order in which they ran. Of one that hung, none.
    tests: dict[str, float]
    #: The classes, modules and packages whose wider fixtures would be set up again if another test ran among theirs.
    with_wider_fixtures: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Victim:
    nodeid: str
    #: How it ended in the run.
    ending: str
    history: History

    @property
    def earlier(self) -> list[Owner]:
        """All that may be a part of the cause, in order: the import of each other file, and each test before it."""
        files, tests = self.history.imported.files, list(self.history.tests)
        imports = [Owner("collection", file) for file in files if file != file_of(self.nodeid)]
        return imports + [Owner("test", test) for test in tests[: tests.index(self.nodeid)]]

    def in_order(self, parts: Collection[Owner]) -> list[Owner]:
        return list(filter(set(parts).__contains__, self.earlier))


def victims_in(mailbox: Mailbox, end: ProcessEnd, settings: Settings) -> Iterator[Victim]:
    """Those of one process. xdist's controller has none, because it only hears of tests."""
    if (imported := mailbox.last("imported")) is None:
        return
    history = History(imported, {}, tuple(set(mailbox.read("wider fixture"))))
    for test in mailbox.tests().values():
        nodeid = without_group(test.nodeid)
        how = ending_of_unfinished(test.nodeid, end, mailbox) if test.outcome == "running" else ending_of(test)
        history.tests[nodeid] = 0 if how == HANGS else test.seconds
        if settings.asks_about(nodeid) or (settings.bisect and how not in (PASSES, IS_SKIPPED)):
            yield Victim(nodeid, how, history)
