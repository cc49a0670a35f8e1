import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import Finding, Frame, Owner, Resource
from pytest_torchguard.policy.rules import BadInput, Rule, parse_rules

FINDING = Finding(
    kind="thread",
    severity="fail",
    owner=Owner("test", "tests/test_a.py::test_a"),
    summary="",
    subject="thread",
    stack=(Frame("site-packages/wandb/sdk.py", 1, "start"), Frame("tests/test_a.py", 2, "test_a")),
    resources=(Resource("thread", "wandb-a@b:1"), Resource("fd", "/tmp/log")),
)


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("thread", True),
        ("*", True),
        ("fd", False),
        (" THREAD : wandb-* ", True),
        ("thread:WANDB-*", False),
        ("thread:wandb-a@b:1", True),
        ("thread:/tmp/log", False),
        ("*@*/wandb/*", True),
        ("thread@tests/test_a.py", True),
        ("thread@*/tests/*", True),
        ("thread@*/other/*", False),
    ],
)
def test_matching(text, matches):
    (rule,) = parse_rules([text], "here")
    assert rule.matches(FINDING.kind, FINDING.names, FINDING.stack, "/project") is matches


def test_lines_as_people_save_them():
    rules = parse_rules(["\ufefffd\r\n\r\n  # why\r\n Thread:a \r\n"], "here")
    assert rules == (Rule("fd", place="here"), Rule("thread", "a", place="here"))


@pytest.mark.parametrize(
    ("text", "hint"),
    [("fd, thread", "one rule a line"), ("fd:", "nothing follows"), ("fd:a # why", "comment"), ("zzz", "Choose from")],
)
def test_errors_say_what_to_write(text, hint):
    with pytest.raises(BadInput, match=f"^here: .*{hint}"):
        parse_rules([text], "here")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.builds("{}{}{}".format, st.sampled_from(list(KINDS)), st.sampled_from(":@"), st.text()))
def test_any_text_is_refused_clearly_or_reads_back_the_same(text):
    try:
        rules = parse_rules([text], "here")
    except BadInput:
        return
    assert parse_rules(map(str, rules), "here") == rules
