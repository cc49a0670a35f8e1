"""Writing the report files that were asked for. A format's code is loaded only then."""

from pathlib import Path

from pytest_torchguard.model import Fault, Run
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.faults import Faults


def write_reports(run: Run, settings: Settings, *, final: bool = True) -> Faults:
    """A report that can't be written is added to the run's faults, and returned. A stream gets only the `final` one."""
    faults = Faults()
    # JSON last, so that it can tell of the other's fault.
    for name, path in ("HTML", settings.html), ("JSON", settings.json):
        if path:
            with faults.contained(f"the {name} report"):
                _write(path, run, settings, final)
            run.faults.update(faults)
    return faults


def amend_reports(run: Run, faults: Faults, settings: Settings, *, final: bool = True) -> dict[str, Fault]:
    """Write them again with these later faults. Returns the faults that pytest has not printed."""
    told = set(run.faults)
    run.faults.update(faults)
    write_reports(run, settings, final=final)
    return {check: fault for check, fault in run.faults.items() if check not in told}


def _write(path: Path, run: Run, settings: Settings, final: bool) -> None:
    from pytest_torchguard.system.files import is_stream, write_atomically

    if path == settings.html:
        from pytest_torchguard.report.html_report import render
    else:
        from pytest_torchguard.report.json_report import render
    if final or not is_stream(path):
        write_atomically(path, render(run, settings))
