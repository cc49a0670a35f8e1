"""Writing verdicts into pytest's own test reports."""

import pytest

from pytest_torchguard.model import Finding, printable
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.report.message import headline, messages
from pytest_torchguard.system.faults import Faults


class ReportWriter:
    def __init__(self, policy: Policy, faults: Faults) -> None:
        self._policy = policy
        self._faults = faults
        #: A rerun of a test finds its cache already filled, and leaks nothing new. It must fail all the same.
        self._failed_before: dict[pytest.Item, list[Finding]] = {}

    def write(
        self,
        item: pytest.Item,
        new: list[Finding],
        failed_anyway: bool,
        held: pytest.TestReport | None,
        teardown: pytest.TestReport,
    ) -> list[Finding]:
        """Fail the reports that the findings call for, and return the findings as they now stand.

        `held` is the test's passed or skipped report, which has not gone out yet.
        """
        earlier = self._failed_before.get(item, [])
        if not (new or earlier):
            return []
        known = {finding.identity for finding in earlier}
        findings = earlier + [finding for finding in new if finding.identity not in known]
        failing = [finding for finding in findings if self._policy.fails(finding)]
        if failing:
            self._failed_before[item] = failing

        if of_test := [finding for finding in failing if finding.owner.type == "test"]:
            if held is not None:
                held.when = "call"  # a test that was skipped in its set-up has no other report to fail
            _fail(held or teardown, self._text(of_test))
        if of_wider := [finding for finding in failing if finding.owner.type != "test"]:
            _fail(teardown, self._text(of_wider))
        if failed_anyway and (warnings := [finding for finding in new if finding.severity == "warn"]):
            # pytest shows a section under the test's failure if its name has "teardown" in it.
            teardown.sections.append(("torchguard, after teardown", self._text(warnings)))
        return findings

    def _text(self, findings: list[Finding]) -> str:
        with self._faults.contained("messages"):
            return messages(findings, self._policy.settings)
        return "\n".join(map(headline, findings))


def add_explanation(report: pytest.TestReport, lines: list[str]) -> None:
    if lines:
        _add_section(report, "\n".join(map(printable, lines)))


def _add_section(report: pytest.TestReport, text: str) -> None:
    # Unlike the report's own sections, these reach JUnit and survive --show-capture=no.
    if add := getattr(report.longrepr, "addsection", None):
        add("torchguard", text)
    else:
        report.longrepr = f"{report.longrepr}\n\n{text}"


def _fail(report: pytest.TestReport, text: str) -> None:
    if report.failed:
        _add_section(report, text)
    else:
        report.outcome, report.longrepr = "failed", text
        vars(report).pop("wasxfail", None)
