"""The findings about a child that has ended, and about one that could not be checked."""

import re
import signal
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_torchguard.children.descendants import Child, Launch
from pytest_torchguard.model import ONLY_A_NOTE, ONLY_WARNS, ChildProcess, Finding, Resource
from pytest_torchguard.shutdown.mailbox import Mailbox, Outcome
from pytest_torchguard.shutdown.signatures import CRASH, HANG, STATUS, Symptom, symptoms
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.system.unmocked import exists

#: Any other signal was sent by someone, and says nothing about the child.
_CRASH_SIGNALS = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")
#: A shell's status is this plus the signal that its command died of.
_SHELL_OFFSET = 128
#: Python's own part of an exit takes far less than this.
_SECONDS_TO_GIVE_UP = 0.9
#: How torch's native code begins a warning.
_NATIVE_WARNING = re.compile(r"^.*\[W[\d ].*$", re.MULTILINE)
_OUTLIVE_A_FORK = ("process", "checkpoint", "teardown", "disk")
_END_WITH_THEIR_PARENT = ("zombie", "pool")


def is_crash(status: int) -> bool:
    return any(status == -getattr(signal, name) for name in _CRASH_SIGNALS)


def status_through_shell(status: int) -> int:
    """What a shell's status tells of its last command's exit: that it crashed, or else nothing bad."""
    return next((each for each in (status, _SHELL_OFFSET - status) if is_crash(each)), 0)


def exit_findings(child: Child, launch: Launch, piped: str, mailbox: Mailbox, sources: SourceFiles) -> list[Finding]:
    """For a child whose work succeeded, and whose status is known. `piped` is the output that was read from it."""
    work, status = child.work, child.status
    assert work is not None and status is not None  # noqa: PT018
    waited = child.waited_until - work.time
    given_up = child.signalled and child.left is None and waited > _SECONDS_TO_GIVE_UP
    outcome = Outcome(
        status if is_crash(status) else 0, work.manifest, hung=work.has_alarm and status == -signal.SIGALRM
    )
    # A pipe does not show where the work's own output ends, so there only native code's words count.
    outcome.stderr = child.stderr or (piped if is_crash(status) else "\n".join(_NATIVE_WARNING.findall(piped)))
    outcome.stacks = mailbox.text("stacks")
    if not child.signalled:
        # Under `-W error` an open file gives such an error, but the file goes with the child.
        outcome.errors = [error for error in mailbox.ignored_errors() if error.type != "ResourceWarning"]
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
    finding = symptom.finding(launch.owner)
    if symptom.evidence is None:
        finding = replace(finding, origin=launch.record.config.origin, stack=launch.record.stack, action="started")
    fix = finding.fix.replace("the test ends", "the child's work ends")
    return replace(finding, summary=f"in a child process, {finding.summary}", fix=fix, processes=(process,))


def outliving(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Of what a process has when it ends, that which its end does not put right."""
    for finding in findings:
        if finding.subject == "process_group":
            reason = "it goes with its process, but can abort or hang that process's exit"
            yield replace(finding, severity="warn", holder=None, details=((ONLY_WARNS, reason),))
        elif finding.subject == "shared_memory" and any(exists(f"/dev/shm/{name}") for name in finding.names):
            yield finding


def at_end_of_fork(finding: Finding) -> Finding | None:
    """The same for the fork in which a test ran. No other check sees the processes and files that this one leaves."""
    if finding.processes or (finding.kind in _OUTLIVE_A_FORK and finding.subject not in _END_WITH_THEIR_PARENT):
        return finding
    return next(outliving([finding]), None)


def unchecked(launch: Launch, pid: int | None, reason: str, fix: str) -> Finding:
    record = launch.record
    return Finding(
        kind="process",
        severity="note",
        owner=launch.owner,
        summary=f"a child is unchecked: {reason}",
        subject="unchecked",
        origin=record.config.origin,
        stack=record.stack,
        resources=(Resource("process", record.name),),
        details=((ONLY_A_NOTE, "nothing is known to be wrong with it"),),
        fix=fix,
        processes=(ChildProcess(pid, record.name, None),) if pid else (),
    )


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """The same finding in several processes is one."""
    by_identity: dict[object, Finding] = {}
    for finding in findings:
        first = by_identity.setdefault(finding.identity, finding)
        processes = sorted({*first.processes, *finding.processes}, key=lambda each: (each.rank or 0, each.pid))
        resources = tuple(dict.fromkeys(first.resources + finding.resources))
        by_identity[finding.identity] = replace(first, processes=tuple(processes), resources=resources)
    return list(by_identity.values())
