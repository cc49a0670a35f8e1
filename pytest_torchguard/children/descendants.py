"""What is known of each launch and each child, put together from the records that they post."""

from dataclasses import dataclass, field

from pytest_torchguard.children import records
from pytest_torchguard.children.records import CHECK, Channel, Launched, WorkEnded
from pytest_torchguard.model import Fault, Finding, Owner
from pytest_torchguard.system.source_files import RawFrame


@dataclass(eq=False)
class Child:
    pid: int
    listening: bool = False
    started_by: float = 0
    checking: bool = False
    #: Whether it has left a request unanswered. Nobody waits for it again until it does answer one.
    silent: bool = False
    answers: dict[Owner, list[Finding]] = field(default_factory=dict)
    work: WorkEnded | None = None
    #: What it leaves behind. None until it has run its exit handlers.
    left: list[tuple[bytes, tuple[RawFrame, ...]]] | None = None
    status: int | None = None
    stderr: str = ""
    piped: str = ""
    signalled: bool = False
    #: When a wait for its end last timed out.
    waited_until: float = 0
    faults: dict[str, Fault] = field(default_factory=dict)


@dataclass(eq=False)
class Launch:
    """One `Process` or one command. A shell may run several Pythons."""

    record: Launched
    #: Whose check judges it: whoever started it, or the fixture that has taken it over.
    owner: Owner
    shell_status: int | None = None


class Descendants:
    def __init__(self, to_parent: Channel) -> None:
        self._to_parent = to_parent
        self.launches: dict[str, Launch] = {}
        self._children: dict[int, Child] = {}
        #: The guarded children by the id of their launch. A quick one posts before its launcher has.
        self._pythons: dict[str, list[Child]] = {}

    def catch_up(self) -> None:
        for record in self._to_parent.unread():
            if isinstance(record, Launched):
                self.launches[record.config.launch] = Launch(record, record.config.owner)
            elif isinstance(record, records.ShellEnded):
                if launch := self.launches.get(record.launch):
                    launch.shell_status = record.status
            elif isinstance(record, records.Started):
                child = self._children.setdefault(record.pid, Child(record.pid))
                self._pythons.setdefault(record.launch, []).append(child)
            else:
                _apply(record, self._children.setdefault(record.pid, Child(record.pid)))

    def pythons_of(self, launch: Launch) -> list[Child]:
        return self._pythons.get(launch.record.config.launch, [])

    def process_of(self, launch: Launch) -> Child:
        """The process that was started, which may be a shell."""
        pid = launch.record.pid
        return self._children.get(pid, Child(pid)) if pid else Child(0, status=launch.shell_status)

    def top_of(self, launch: Launch) -> Launch:
        """The launch by pytest's own process from which this one descends."""
        return self.launches.get(launch.record.config.top_launch, launch)

    def forget(self, launch: Launch) -> None:
        del self.launches[launch.record.config.launch]
        for child in self.process_of(launch), *self._pythons.pop(launch.record.config.launch, ()):
            self._children.pop(child.pid, None)


def _apply(record: object, child: Child) -> None:
    match record:
        case records.Listening():
            child.listening, child.started_by = True, record.started_by
        case records.Checking():
            child.checking = True
        case records.Checked():
            child.answers[record.owner] = record.findings
            child.checking = child.silent = False
        case records.WorkEnded():
            child.work, child.listening = record, False
        case records.HandlersRan():
            child.left = record.left
        case records.Ended():
            child.status, child.stderr, child.listening = record.status, record.stderr, False
        case records.Piped():
            child.piped = record.stderr
        case records.Signalled():
            child.signalled = True
        case records.WaitTimedOut():
            child.waited_until = record.time
        case records.SwitchedOff():
            child.faults = record.faults
            child.listening &= CHECK not in record.faults
