"""The command `torchguard merge`: one verdict, one report and one baseline from the JSON reports of many runs."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Run, counted, printable
from pytest_torchguard.policy.merging import merged
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.policy.settings import Settings, check_own_files, parse_path
from pytest_torchguard.policy.staleness import review
from pytest_torchguard.policy.verdict import why_it_fails
from pytest_torchguard.report.files import write_reports
from pytest_torchguard.report.github import annotation_lines
from pytest_torchguard.report.stored import expanded, read_reports
from pytest_torchguard.report.summary import fault_lines, summary
from pytest_torchguard.watcher.output import say

_FAILED, _ERROR = 1, 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchguard", description="Work with the reports of pytest-torchguard.")
    about = "Give one verdict on the shards and legs of a CI matrix."
    statuses = "The exit status is 0 if they pass, 1 if they fail, and 2 for an error."
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add = commands.add_parser("merge", help=about, description=about, epilog=statuses).add_argument
    add("reports", nargs="+", metavar="REPORT", help="A file from --torchguard-json, or a pattern for such files.")
    add("--baseline", metavar="PATH", help="Accept the findings in this file, and say which of its entries are stale.")
    add("--update-baseline", action="store_true", help="Rewrite that file from these reports.")
    add("--strict", action="store_true", help="Also fail on warnings, stale entries and checks that were switched off.")
    add("--json", metavar="PATH", help="Write one JSON report.")
    add("--html", metavar="PATH", help="Write one HTML report.")
    add("-v", "--verbose", action="store_true", help="Show every message and entry.")
    return parser


def _settings(options: argparse.Namespace, reports: Sequence[Path]) -> Settings:
    def path(name: str, *, written: bool = True) -> Path | None:
        value = getattr(options, name)
        return None if value is None else parse_path(value, Path(), f"--{name}", written)

    baseline, json, html = path("baseline", written=options.update_baseline), path("json"), path("html")
    if options.update_baseline and not baseline:
        raise BadInput("--update-baseline needs --baseline=PATH.")
    check_own_files({"--baseline": baseline, "--json": json, "--html": html}, reports)
    return Settings(
        Path.cwd(),
        strict=options.strict,
        verbose=options.verbose,
        json=json,
        html=html,
        baseline=baseline,
        update_baseline=options.update_baseline,
        flag_prefix="--",
    )


def _lines(run: Run, settings: Settings) -> Iterator[str]:
    yield from summary(run, settings)
    yield from annotation_lines(run.findings, settings)
    yield from fault_lines(run.faults, settings)
    if old := [name for name, part in run.parts.items() if part.complete and not part.coverage]:
        yield printable(f"torchguard: {counted(len(old), 'report')} can't tell which tests ran, such as {old[0]}")
    if settings.update_baseline and not (run.baseline.added or run.baseline.removed):
        yield "torchguard: no entry was added to the baseline, and none was removed"
    if settings.strict and not settings.baseline:
        yield "torchguard: without --baseline, no entry is checked for being stale"


def _merge(options: argparse.Namespace) -> int:
    paths = list(expanded(options.reports))
    settings = _settings(options, paths)
    policy = Policy(settings)
    run = merged(read_reports(paths), policy)
    if run.guarded and policy.baseline:
        run.baseline = review(run, policy, KINDS)
    for line in _lines(run, settings):
        say(line)
    if unwritten := write_reports(run, settings):
        raise OSError("; ".join(f"can't write {report}: {fault.message}" for report, fault in unwritten.items()))
    reasons = why_it_fails(run, settings)
    verdict = f"FAILED: {'; '.join(reasons)}" if reasons else "passed"
    say(printable(f"torchguard: the merge of {counted(len(run.parts), 'report')} {verdict}"))
    return _FAILED if reasons else 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _merge(options)
    except (BadInput, OSError) as error:
        say(printable(f"torchguard: error: {error}"), stderr=True)
        return _ERROR


if __name__ == "__main__":
    sys.exit(main())
