"""Writing the report files that were asked for."""

from pytest_torchguard.model import Run
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.html_report import render_html
from pytest_torchguard.report.json_report import render_json
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.files import is_stream, write_atomically


def write_reports(run: Run, settings: Settings, *, final: bool = True) -> None:
    """A report that can't be written is added to the run's faults. A stream gets only the `final` one."""
    # JSON last, so that it can tell of the other's fault.
    for name, path, render in ("HTML", settings.html, render_html), ("JSON", settings.json, render_json):
        if path and (final or not is_stream(path)):
            faults = Faults()
            with faults.contained(f"the {name} report"):
                write_atomically(path, render(run, settings))
            run.faults.update(faults)
