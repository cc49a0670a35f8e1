"""What went wrong in one exit, from what the process has recorded."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_torchguard.exit.records import Evidence, ExitManifest, IgnoredError, Outcome
from pytest_torchguard.model import ONLY_A_NOTE, Count, Finding, Owner, Resource
from pytest_torchguard.system.exits import (
    CRASH,
    DAEMON_THREAD,
    DRIVER,
    HANG,
    IGNORED,
    PRODUCER,
    SLOW,
    STATUS,
    Signature,
    ending,
    is_crash,
)
from pytest_torchguard.system.source_files import RawFrame, SourceFiles

_SLOW_SECONDS = 10
_LINES_SHOWN = 6


class Symptom(NamedTuple):
    """One thing that went wrong in one exit."""

    signature: Signature
    summary: str
    #: Equal for the same failure in another process.
    key: tuple[object, ...]
    output: str = ""
    evidence: Evidence | None = None
    #: A crash or a hang. One race at exit can show as either, depending on what else has run.
    fatal: bool = False

    def finding(self, owner: Owner, *details: tuple[str, str], the_end: str = "the test ends") -> Finding:
        """Details whose text is empty are left out."""
        signature, evidence = self.signature, self.evidence
        rows = (("stacks" if signature is HANG else "output", self.output), ("meaning", signature.meaning), *details)
        return Finding(
            kind="exit",
            severity=signature.severity,
            owner=owner,
            summary=self.summary,
            subject=signature.name,
            origin=evidence.origin if evidence else None,
            stack=evidence.stack if evidence else (),
            resources=(Resource("exit", signature.name),),
            details=tuple(row for row in rows if row[1]),
            fix=signature.fix.format(the_end=the_end),
            counts=(Count(only_warns=signature.severity != "fail"),),
        )


def unchecked_child(owner: Owner, command: str, reason: str, fix: str) -> Finding:
    """The note on a guarded child whose exit, or whose task, could not be judged."""
    summary, details = f"a child is unchecked: {reason}", ((ONLY_A_NOTE, "nothing is known to be wrong with it"),)
    resources = (Resource("process", command),)
    return Finding("process", "note", owner, summary, "unchecked", resources=resources, details=details, fix=fix)


def symptoms(outcome: Outcome, sources: SourceFiles) -> list[Symptom]:
    manifest = outcome.manifest
    if manifest is None or outcome.end.interrupted:
        return []
    found = [*_ending(outcome, manifest), *_ignored_errors(outcome, manifest, sources)]
    if not found and outcome.end.seconds > _SLOW_SECONDS:
        found.append(Symptom(SLOW, f"interpreter exit took {outcome.end.seconds:.0f} s", (SLOW.name,)))
    return list({(symptom.key, symptom.evidence): symptom for symptom in found}.values())


def _ending(outcome: Outcome, manifest: ExitManifest) -> Iterator[Symptom]:
    if outcome.end.hung:
        summary = f"the interpreter hung at exit, and was ended after {manifest.timeout:g} s"
        stacks = outcome.mailbox.text("stacks")
        for evidence in _hang_evidence(stacks, outcome.mailbox.last("still running") or (), manifest) or [None]:  # type: ignore[list-item]
            yield Symptom(HANG, summary, (HANG.name,), stacks.strip(), evidence, fatal=True)
        return
    lines = [line for line in (outcome.stderr or "").splitlines() if line.strip()]
    signature, what = None, ""
    if is_crash(outcome.end.status):
        signature, what = CRASH, f"{ending(outcome.end.status)} at exit"
    elif outcome.end.status != manifest.status:
        signature, what = STATUS, f"exited with status {outcome.end.status}, not pytest's {manifest.status}"
    for known in (DRIVER, PRODUCER, DAEMON_THREAD) if signature is CRASH else (DRIVER, PRODUCER):
        if matching := [line for line in lines if known.words in line]:
            summary = f'the interpreter {what or "exited"} with "{known.words}"'
            yield Symptom(known, summary, (known.name,), matching[0].strip(), fatal=signature is CRASH)
            return
    if signature:
        key = signature.name, outcome.end.status
        yield Symptom(
            signature, f"the interpreter {what}", key, "\n".join(lines[-_LINES_SHOWN:]), fatal=signature is CRASH
        )


def parse_dump(text: str) -> dict[int, tuple[RawFrame, ...]]:
    """The stacks in faulthandler's output by thread ident, with the main thread's first."""
    stacks = {}
    for ident, lines in reversed(re.findall(r"[Tt]hread (0x[0-9a-f]+).*\n((?:  .*\n?)*)", text)):
        frames = re.findall(r'File "(.*)", line (\d*)\S* in (.*)', lines)
        stacks[int(ident, 16)] = tuple(
            (_unescaped(file), int(line or 0), _unescaped(function)) for file, line, function in frames
        )
    return stacks


def _unescaped(text: str) -> str:
    """faulthandler writes only ASCII."""
    return re.sub(
        r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda found: found[0].encode().decode("unicode_escape"), text
    )


def _hang_evidence(dump: str, still_running: Sequence[int], manifest: ExitManifest) -> list[Evidence]:
    stacks = parse_dump(dump)
    main = [(file, function) for file, _, function in next(iter(stacks.values()), ())]
    if main and main[0][1] == "_shutdown":  # joining the non-daemon threads
        return [evidence for ident in stacks if (evidence := manifest.threads.get(ident))]
    if executors := [file for file, function in main if function == "_python_exit"]:  # joining their threads
        stuck = (ident for ident, stack in stacks.items() if any(file in executors for file, _, _ in stack))
        return [evidence for ident in stuck if (evidence := manifest.threads.get(ident))]
    if [function for _, function in main[-2:]] == ["join", "_exit_function"]:  # joining multiprocessing's children
        return [manifest.children[pid] for pid in still_running]
    evidence = manifest.callbacks.get(main[-1]) if main else None
    # multiprocessing's callback serves all tests, so who registered it proves nothing.
    return [evidence] if evidence and main[-1][1] != "_exit_function" else []


def _ignored_errors(outcome: Outcome, manifest: ExitManifest, sources: SourceFiles) -> Iterator[Symptom]:
    for error in outcome.errors:
        evidence = _error_evidence(error, manifest)
        # An executor's finalizer has no `self`, and is known only by its file.
        files = [error.frames[0][0]] if error.frames and evidence is None else []
        if manifest.reported.intersection([*files, *(instance for *_, instance in error.frames)]):
            continue
        where = "an atexit callback" if error.at_exit_callback else "a finalizer"
        message = error.message.partition("\n")[0]
        summary = f"an error was ignored at exit, in {where}: {error.type}{message and ': '}{message}"
        frames = [f"{sources.short(file)}:{line} in {name}" for file, line, name, _ in error.frames]
        key = IGNORED.name, error.type, *frames[-1:]
        yield Symptom(IGNORED, summary, key, "\n".join(frames[-_LINES_SHOWN:]), evidence)


def _error_evidence(error: IgnoredError, manifest: ExitManifest) -> Evidence | None:
    if not error.at_exit_callback:
        return manifest.objects.get(error.frames[0][3]) if error.frames else None
    if error.callback_id in manifest.callbacks or not error.frames:
        return manifest.callbacks.get(error.callback_id)
    file, _, function, _ = error.frames[0]  # Python 3.13 no longer says which callback it was
    return manifest.callbacks.get((file, function))
