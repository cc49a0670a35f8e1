"""The closing summary, which stays short however many findings there are."""

import collections
import textwrap
from collections.abc import Iterator

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Fault, Finding, Run, counted, first_few, grouped, printable, shortened
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.policy.verdict import only_strict
from pytest_torchguard.report.message import by_object, message

_GROUPS_SHOWN = 10
_MESSAGES_SHOWN = 3
_SUMMARY_WIDTH = 90


def by_origin(findings: list[Finding]) -> list[list[Finding]]:
    """Findings that one fix would clear, failures first and then the largest group."""
    groups = grouped(findings, lambda finding: (finding.severity, finding.kind, finding.cause or finding.subject))
    return sorted(groups.values(), key=lambda group: (group[0].severity != "fail", -len(group)))


def _tally(findings: list[Finding], noun: str) -> str:
    kinds = collections.Counter(finding.kind for finding in findings).most_common()
    return f"{counted(len(findings), noun)} ({', '.join(f'{count} {kind}' for kind, count in kinds)})"


def totals(run: Run, settings: Settings) -> str:
    parts = [f"{counted(run.guarded, 'test')} guarded"]
    for severity, noun in ("fail", "leak"), ("warn", "warning"), ("accepted", "accepted finding"):
        if findings := [finding for finding in run.findings if finding.severity == severity]:
            parts.append(_tally(findings, noun))
    if not run.findings:
        parts.append(_without_findings(run, settings))
    if notes := run.notes:
        parts.append(_tally(notes, "note"))
    remarks = [*_shortcomings(run, settings), *(["report only"] if settings.report_only else [])]
    return "; ".join([", ".join(parts), *remarks])


def _without_findings(run: Run, settings: Settings) -> str:
    if not run.guarded or settings.off >= KINDS.keys():
        return "nothing checked"
    return "no leaks" if run.complete and not (run.faults or run.unchecked or run.unseen_exit) else "nothing found"


def not_checked(run: Run, settings: Settings) -> Iterator[str]:
    """What was left out, though the plugin had no fault."""
    if off := settings.off:
        yield f"torchguard_allow switches off {'*' if off >= KINDS.keys() else ', '.join(sorted(off))}"
    yield from sorted(run.unchecked)
    for worker in run.crashed_workers:
        yield f"{worker} crashed, so its last test and its fixtures were not checked"
    if run.unseen_exit:
        yield f"an exit was not judged: {run.unseen_exit}"


def _shortcomings(run: Run, settings: Settings) -> Iterator[str]:
    if run.faults:
        yield f"a fault switched off {', '.join(run.faults)}"
    yield from not_checked(run, settings)
    if not (run.complete or run.crashed_workers):
        yield f"{'a' if run.parts else 'the'} run did not reach its end"


def _owners(group: list[Finding]) -> str:
    owners = first_few(list(dict.fromkeys(finding.owner.name for finding in group)), 1, " ")
    runs = sorted({run for finding in group for run in finding.runs})
    return f"{owners} (in {first_few(runs)})" if runs else owners


def _group_line(group: list[Finding]) -> str:
    first = group[0]
    what = f" at {first.cause}" if first.cause else f": {shortened(first.summary, _SUMMARY_WIDTH)}"
    return printable(f"{len(group):>5} {first.severity} {first.kind}{what}: {_owners(group)}")


def _note_lines(notes: list[Finding], settings: Settings) -> Iterator[str]:
    """At most ten lines, one for each group of notes that are alike."""
    groups = grouped(notes, lambda note: (note.kind, note.subject))
    largest_first = sorted(groups.values(), key=lambda group: (-sum(note.size for note in group), -len(group)))
    shown = largest_first if settings.verbose else largest_first[: _GROUPS_SHOWN - 1]
    for group in shown:
        summary = textwrap.shorten(group[0].summary, _SUMMARY_WIDTH, placeholder=" ...")
        yield printable(f"{len(group):>5} note {group[0].kind}: {summary}: {_owners(group)}")
    if notes and not settings.verbose:
        more = f"and {counted(len(groups) - len(shown), 'more group')}; " if len(shown) < len(groups) else ""
        yield f"      {more}notes fail nothing, and -v shows each with its fix"


def fault_lines(faults: dict[str, Fault], settings: Settings) -> Iterator[str]:
    for check, fault in faults.items():
        yield printable(f"torchguard: switched off {check} after a fault: {fault.message}")
        if settings.verbose:
            yield from (printable(f"    {line}") for line in fault.traceback.splitlines())
    if not settings.verbose and any(fault.traceback for fault in faults.values()):
        yield "torchguard: -v shows each fault's traceback, for a bug report"


def summary(run: Run, settings: Settings) -> Iterator[str]:
    groups = by_origin([finding for finding in run.findings if finding.severity != "accepted"])
    # pytest has already shown the message of each failure of its own, under its test's name. Show the others here.
    untold = [group[0] for group in groups if settings.report_only or run.parts or group[0].severity == "warn"]
    wanted = {id(finding) for finding in untold if not finding.failed_anyway}
    whole = {id(finding): same for same in by_object(run.findings) for finding in same if id(finding) in wanted}
    told = list({id(same): same for finding in untold if (same := whole.get(id(finding)))}.values())
    most = _GROUPS_SHOWN if run.parts else _MESSAGES_SHOWN
    for same in [*told, *by_object(run.notes)] if settings.verbose else told[:most]:
        yield from (printable(same[0].owner.name), message(same[0], settings, same[1:]), "")
    yield f"torchguard: {totals(run, settings)}"
    shown = groups if settings.verbose else groups[:_GROUPS_SHOWN]
    yield from map(_group_line, shown)
    if len(shown) < len(groups):
        yield f"      and {counted(len(groups) - len(shown), 'more origin')}; -v shows all"
    yield from _note_lines(run.notes, settings)
    if settings.baseline:
        from pytest_torchguard.report.baseline_review import review_lines

        yield from review_lines(run.baseline, settings, with_unconfirmed=bool(run.parts))


def closing_lines(run: Run, settings: Settings) -> Iterator[str]:
    """For the very end of the output, since pytest's own last line may say that all tests passed."""
    if run.unshown:
        leaks = counted(len(run.unshown), "leak")
        yield printable(f"torchguard: this run fails for {leaks} that no test's result shows: {_owners(run.unshown)}")
    if reasons := list(only_strict(run, settings)):
        yield printable(f"torchguard: {settings.flag('strict')} fails this run for {', '.join(reasons)}")
