"""Whether the plugin fails a run, or a merge of runs, and why."""

from collections.abc import Iterator

from pytest_torchguard.model import Run, counted, first_few
from pytest_torchguard.policy.settings import BASELINE, Settings


def why_it_fails(run: Run, settings: Settings) -> list[str]:
    """Empty if it passes."""
    return [
        *_in_any_case(run, settings),
        *(f"{settings.flag('strict')} refuses {it}" for it in only_strict(run, settings)),
    ]


def _in_any_case(run: Run, settings: Settings) -> Iterator[str]:
    leaks = sum(finding.severity == "fail" for finding in run.findings) - _warnings_that_fail(run, settings)
    if leaks and not settings.report_only:
        yield counted(leaks, "leak")
    if settings.update_baseline and BASELINE in run.faults:  # or a script would take the old baseline for the new
        yield "the baseline was not updated"
    # Each of these has failed its own pytest run. A merge must not turn it green.
    if names := [name for name, part in run.parts.items() if not part.complete]:
        yield f"{counted(len(names), 'incomplete run')} ({first_few(names)})"
    if names := [name for name, part in run.parts.items() if _has_unexplained_exit(part)]:
        yield f"a bad exit with no finding ({first_few(names)})"
    if run.parts and not run.guarded:
        yield "no test was guarded"


def only_strict(run: Run, settings: Settings) -> Iterator[str]:
    """What fails it only because it is strict."""
    if warnings := _warnings_that_fail(run, settings):
        yield counted(warnings, "warning")
    if settings.strict and run.baseline.stale:
        yield counted(len(run.baseline.stale), "stale baseline entry")
    if settings.strict and run.faults:
        yield f"{counted(len(run.faults), 'unfinished check')} ({', '.join(run.faults)})"


def _warnings_that_fail(run: Run, settings: Settings) -> int:
    return sum(settings.strict and (each.severity, each.ruled_severity) == ("fail", "warn") for each in run.findings)


def _has_unexplained_exit(run: Run) -> bool:
    return run.exit == "bad" and not any(finding.kind == "exit" for finding in run.findings)
