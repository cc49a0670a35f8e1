"""Notes, and the rules that make them fail. A variable that is left set is the cheapest note to come by."""

import pytest

from pytest_torchguard.model import Finding, Owner, Resource, under_rules
from pytest_torchguard.policy.policy import Policy
from pytest_torchguard.policy.rules import Rule
from pytest_torchguard.policy.settings import Settings

NOTE = "import os\ndef test_sets(): os.environ['MASTER_PORT'] = '1'\n"
MANY_NOTES = "import os\n" + "".join(f"def test_{n}(): os.environ['VARIABLE_{n}'] = '1'\n" for n in range(30))


def test_a_note_fails_nothing_and_is_no_finding(suite, mode):
    suite.write(NOTE + "def test_inside(leak_guard):\n os.environ['RANK'] = '1'\n assert leak_guard.findings() == []")
    result = suite.guarded("--torchguard-strict", "-otorchguard_warn=state", "--torchguard-html=report.html", *mode)
    assert (result.status, result.findings) == (0, [])
    assert result.verdicts == [("test_inside", "note", "state"), ("test_sets", "note", "state")]
    assert "2 notes (2 state)" in result.output
    assert "note: the environment variable MASTER_PORT was set" in (suite.path / "report.html").read_text()


def test_a_note_has_the_fields_of_a_finding(suite):
    result = suite.write(NOTE + "KEPT = []\ndef test_leaks(): KEPT.append(open(__file__))").guarded()
    assert result.notes[0].keys() == result.findings[0].keys()


def test_the_terminal_gives_notes_ten_lines_unless_verbose(suite):
    lines = suite.write(MANY_NOTES).guarded().output.partition("30 notes (30 state)")[2].partition("\n=")[0]
    assert len([line for line in lines.splitlines() if line.startswith(" ")]) == 10
    assert "and 21 more groups" in lines
    verbose = suite.guarded("-v").output
    assert all(f"or enforce  torchguard_fail = state:env.VARIABLE_{n}\n" in verbose for n in range(30))


def test_a_baseline_takes_a_note_only_once_a_rule_has_made_it_fail(suite):
    baseline, rule = "--torchguard-baseline=leaks.txt", "-otorchguard_fail=state:env.MASTER_*"
    suite.write(NOTE).guarded(baseline, "--torchguard-update-baseline")
    assert "test_sets" not in (suite.path / "leaks.txt").read_text()
    red = suite.guarded(baseline, rule)
    assert (red.status, red.notes) == (1, [])
    assert "fails by    torchguard_fail = state:env.MASTER_*" in red.failure_of("test_sets")
    suite.guarded(baseline, rule, "--torchguard-update-baseline")
    green = suite.guarded(baseline, rule, "--torchguard-strict")
    assert (green.status, green.verdicts) == (0, [("test_sets", "accepted", "state")])


def test_an_allowed_note_is_in_no_report(suite):
    result = suite.write(NOTE).guarded("-v", "-otorchguard_fail=state", "-otorchguard_allow=state:env.MASTER_*")
    assert (result.status, result.verdicts, "MASTER_PORT" in result.output) == (0, [], False)


@pytest.mark.parametrize(
    ("options", "of_note", "of_warning", "of_failure"),
    [
        ("", "note", "warn", "fail"),
        ("warn", "note", "warn", "warn"),
        ("fail", "fail", "fail", "fail"),
        ("fail warn", "fail", "fail", "fail"),
        ("allow warn", "dropped", "accepted", "accepted"),
        ("allow fail", "dropped", "accepted", "accepted"),
    ],
)
def test_allow_beats_fail_and_fail_beats_warn(tmp_path, options, of_note, of_warning, of_failure):
    policy = Policy(Settings(tmp_path, **{option: (Rule("state", "cwd"),) for option in options.split()}))

    def verdict(severity):
        found = Finding("state", severity, Owner("test", "test_it"), "", "cwd", resources=(Resource("state", "cwd"),))
        (decided,) = policy.conclude([under_rules(found, policy.settings.rules())])
        return "dropped" if decided.severity == "note" and decided.accepted_by else decided.severity

    assert [verdict(each) for each in ("note", "warn", "fail")] == [of_note, of_warning, of_failure]
