"""What a replay is asked to run, and what it tells of its collection."""

from typing import NamedTuple


class ReplayRequest(NamedTuple):
    """It is posted as `request` in the replay's mailbox, before the replay starts."""

    tests: list[str]
    #: The files to collect. None is whatever the replay's arguments say.
    files: list[str] | None = None
    #: The status for pytest to choose, whatever these tests do. Without it, a wrong status could pass for the right.
    status: int | None = None
    exit_timeout: float | None = None


class Collected(NamedTuple):
    """A replay posts this as `collected` once its pytest has finished."""

    #: The files in which tests were found.
    files: list[str]
    #: The files and folders that failed or were skipped, each with the reason.
    uncollected: dict[str, str]

    def why_not(self, nodeid: str) -> str:
        """What has happened to a test or a file that the replay was to run, and has not."""
        if (file := nodeid.partition("::")[0]) in self.files:
            return "did not run"
        reasons = (reason for path, reason in self.uncollected.items() if path == "." or file.startswith(path))
        return "was not collected" + next((f" ({reason})" for reason in reasons), "")
