"""The same tests get the same verdicts and the same baseline on every system and every Python."""

import sys
from pathlib import Path

import pytest
from harness import SCENARIOS

HERE = Path(__file__).parent
BASELINE = HERE.parent / "samples/baseline-any-system.txt"


def test_verdicts(suite, mode):
    suite.check_scenario("any_system", *mode)


@pytest.mark.torch
@pytest.mark.skipif(sys.platform == "linux", reason="the other scenarios cover this, and much more")
def test_verdicts_with_torch(suite):
    suite.check_scenario("any_system_torch")


@pytest.mark.linux
def test_verdicts_with_the_answers_of_macos(suite):
    suite.write((HERE / "like_macos.py").read_text(), "conftest.py")
    result = suite.check_scenario("any_system", unseen={"test_orphan"})
    assert "psutil back end, which does not see orphans" in result.output
    assert "test_file_kept0/log" in result.failure_of("test_file_kept")


def test_baseline_is_the_same_file(suite):
    suite.write((SCENARIOS / "any_system.py").read_text(), "tests/unit/test_any_system.py")
    assert suite.guarded("--torchguard-baseline=baseline.txt", "--torchguard-update-baseline").status == 0
    written = (suite.path / "baseline.txt").read_bytes()
    assert written == BASELINE.read_bytes().replace(b"\r\n", b"\n")  # git may have changed the sample's line ends
