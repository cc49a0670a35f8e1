"""From what is known of a child to the findings about it."""

import re
import signal
from collections.abc import Iterable
from dataclasses import replace

from pytest_torchguard.children.descendants import Child, Launch
from pytest_torchguard.exit.records import Outcome, ignored_errors
from pytest_torchguard.exit.symptoms import Symptom, symptoms, unchecked_child
from pytest_torchguard.model import ChildProcess, Finding, ProcessEnd, grouped, in_all_children
from pytest_torchguard.system.exits import CRASH, HANG, STATUS
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.source_files import SourceFiles

#: Any other signal was sent by someone, and says nothing about the child.
_CRASH_SIGNALS = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")
#: A shell's status is this plus the signal that its command died of.
_SHELL_OFFSET = 128
#: Python's own part of an exit takes far less than this.
_SECONDS_TO_GIVE_UP = 0.9
#: How torch's native code begins a warning.
_NATIVE_WARNING = re.compile(r"^.*\[W[\d ].*$", re.MULTILINE)


def _has_crashed(status: int) -> bool:
    return any(status == -getattr(signal, name) for name in _CRASH_SIGNALS)


def status_through_shell(status: int) -> int:
    """What a shell's status tells of its last command's exit: that it crashed, or else nothing bad."""
    return next((each for each in (status, _SHELL_OFFSET - status) if _has_crashed(each)), 0)


def exit_findings(child: Child, launch: Launch, piped: str, mailbox: Mailbox, sources: SourceFiles) -> list[Finding]:
    """For a child whose work succeeded, and whose status is known. `piped` is the output that was read from it."""
    work, status = child.work, child.status
    assert work is not None and status is not None  # noqa: PT018
    waited = child.waited_until - work.time
    given_up = child.signalled and child.left is None and waited > _SECONDS_TO_GIVE_UP
    end = ProcessEnd(status if _has_crashed(status) else 0, hung=mailbox.has("hung"))
    # A pipe does not show where the work's own output ends, so there only native code's words count.
    stderr = child.stderr or (piped if _has_crashed(status) else "\n".join(_NATIVE_WARNING.findall(piped)))
    # Under `-W error` an open file gives such an error, but the file goes with the child.
    errors = [] if child.signalled else [error for error in ignored_errors(mailbox) if error.type != "ResourceWarning"]
    outcome = Outcome(end, mailbox, work.manifest, stderr, errors)
    found = symptoms(outcome, sources)
    if not (child.stderr or child.piped):  # the last lines are then its launcher's
        found = [each._replace(output="") if each.signature is CRASH else each for each in found]
    if given_up and not (found or status == 0):
        summary = f"the interpreter hung at exit, and was stopped after {waited:.0f} s"
        found = [Symptom(HANG, summary, (), evidence=next(iter(work.manifest.threads.values()), None))]
    elif status > 0 and work.status_known and not (found or child.signalled):
        found = [Symptom(STATUS, f"the interpreter exited with status {status}, though its work had succeeded", ())]
    return [_exit_finding(symptom, launch, work.process) for symptom in found]


def _exit_finding(symptom: Symptom, launch: Launch, process: ChildProcess) -> Finding:
    finding = symptom.finding(launch.owner, the_end="the child's work ends")
    if symptom.evidence is None:
        finding = replace(finding, origin=launch.record.config.origin, stack=launch.record.stack, action="started")
    return replace(finding, summary=f"in a child process, {finding.summary}", processes=(process,))


def unchecked(launch: Launch, pid: int | None, reason: str, fix: str) -> Finding:
    record = launch.record
    finding = unchecked_child(launch.owner, record.name, reason, fix)
    processes = (ChildProcess(pid, record.name, None),) if pid else ()
    return replace(finding, origin=record.config.origin, stack=record.stack, processes=processes)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """The same finding in several processes is one."""
    # A note that a rule accepts has the identity of one that it does not.
    alike = grouped(findings, lambda finding: (finding.identity, finding.accepted_by, finding.fix))
    return list(map(in_all_children, alike.values()))
