"""The closing line says "no leaks" only of what was checked."""

from pathlib import Path

import pytest
from harness import XDIST

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Fault, Run
from pytest_torchguard.policy.rules import Rule
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.summary import totals


@pytest.mark.parametrize(
    ("run", "off", "line"),
    [
        (Run(guarded=2, complete=True), [], "2 tests guarded, no leaks"),
        (Run(complete=True), [], "0 tests guarded, nothing checked"),
        (Run(guarded=2, complete=True), KINDS, "2 tests guarded, nothing checked; torchguard_allow switches off *"),
        (Run(guarded=2, complete=True), ["fd"], "2 tests guarded, no leaks; torchguard_allow switches off fd"),
        (Run(guarded=2), [], "2 tests guarded, nothing found; the run did not reach its end"),
        (
            Run(guarded=2, complete=True, faults={"fd": Fault("")}),
            [],
            "2 tests guarded, nothing found; a fault switched off fd",
        ),
    ],
)
def test_totals_say_what_was_not_checked(run, off, line):
    assert totals(run, Settings(Path(), allow=tuple(map(Rule, off)))) == line


CUT_SHORT = """
    import os, pytest
    KEPT = []

    @pytest.fixture(scope="module")
    def careless():
        KEPT.append(open(__file__))

    def test_first(careless): pass
    def test_second(careless): {end}
"""


@pytest.mark.parametrize(
    ("end", "args", "reason"),
    [
        ("pytest.exit('enough', returncode=0)", (), "the run did not reach its end"),
        ("os._exit(1)", (*XDIST[:2], "-n1"), "gw0 crashed, so its last test and its fixtures were not checked"),
    ],
    ids=["pytest.exit", "crashed worker"],
)
def test_fixture_that_was_never_checked_is_not_called_clean(suite, end, args, reason):
    result = suite.write(CUT_SHORT.format(end=end)).guarded("--torchguard-html=report.html", *args)
    assert f"1 test guarded, nothing found; {reason}" in result.output
    assert reason in (suite.path / "report.html").read_text()
    assert not result.report["complete"]
