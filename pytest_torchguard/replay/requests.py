"""What a replay is asked to run, and what it tells of its collection."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pytest_torchguard.model import file_of
from pytest_torchguard.system.log import Mailbox


class ReplayRequest(NamedTuple):
    """It is posted as `request` in the replay's mailbox, before the replay starts."""

    #: A test may be there more than once. Each time that one ends, the fields of its `TestRecord` go to `finished`.
    tests: list[str]
    #: The files to collect. None is whatever the replay's arguments say.
    files: list[str] | None = None
    #: The status for pytest to choose, whatever these tests do. Without it, a wrong status could pass for the right.
    status: int | None = None
    exit_timeout: float | None = None
    #: After so many seconds in which no test has begun or ended, the replay is killed as hung.
    patience: float | None = None
    #: A test, and a way for it to end after which no more tests are needed.
    stop_at: tuple[str, str] | None = None
    #: The tests that only set up these fixtures, and run none of their own code.
    only_fixtures: Mapping[str, Collection[str]] = {}
    #: The tests of whose code the names are noted.
    traced: Sequence[str] = ()
    #: To compare the state up to the first of those tests: the test or file from whose start, and the libraries'
    #: globals to include, each as a module and a name.
    compared: tuple[str, Collection[tuple[str, str]]] | None = None


class Collected(NamedTuple):
    """A replay posts this as `collected` once it has collected."""

    #: The files in which tests were found.
    files: list[str]
    #: The files and folders that failed or were skipped, each with the reason.
    uncollected: dict[str, str]

    @classmethod
    def read(cls, mailbox: Mailbox) -> "Collected":
        """Empty if the replay has ended before that."""
        return mailbox.last("collected") or cls([], {})

    def why_not(self, nodeid: str) -> str:
        """What has happened to a test or a file that the replay was to run, and has not."""
        if (file := file_of(nodeid)) in self.files:
            return "did not run"
        reasons = (reason for path, reason in self.uncollected.items() if path == "." or file.startswith(path))
        return "was not collected" + next((f" ({reason})" for reason in reasons), "")
