"""Bad input gets a short refusal that gives the right form, and large input costs no more than its size."""

import pytest

from pytest_torchguard import State
from pytest_torchguard.model import CacheSlot, Count, Finding, Frame, Owner
from pytest_torchguard.policy import baseline
from pytest_torchguard.policy.entries import Entry, items_of
from pytest_torchguard.policy.rules import BadInput, parse_rule
from pytest_torchguard.policy.settings import parse_seconds

HEADER = "torchguard baseline, format 2\n"


def refusal(call, *args):
    with pytest.raises(BadInput) as caught:
        call(*args)
    assert len(str(caught.value)) < 600
    return str(caught.value)


@pytest.mark.parametrize("value", [10**400, 10**5000, "9" * 5000, 1e10, "inf", "nan"], ids=range(6))
def test_number_that_is_too_large(value):
    assert "from 0 to 1,000,000,000" in refusal(parse_seconds, value, "grace")


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("thread:a-*, thread:b-*", "write one rule a line, or a list in a mark. The first is 'thread:a-*'"),
        ("thread:a-* fd@b.py", "The first is 'thread:a-*'"),
        ("thread:a;shm", "The first is 'thread:a'"),
        ("thread:a-*,", "The first is 'thread:a-*'"),
        ("exit:crsh", "Did you mean 'crash'?"),
        pytest.param("fd:" + "x" * 10_000, "more than 10,000 characters", id="long"),
    ],
)
def test_bad_rule(rule, advice):
    assert advice in refusal(parse_rule, rule, "pytest.ini")


@pytest.mark.parametrize("rule", ["process:cut -d, -f1", "process:sh -c a; exit 0", "thread:main thread", "exit:*_*"])
def test_rule_that_only_looks_like_two(rule):
    assert str(parse_rule(rule, "pytest.ini")) == rule


def test_baseline_that_is_too_large(tmp_path):
    (path := tmp_path / "leaks.txt").write_text(HEADER + "#\n" * 2**24)
    assert "larger than 32 MiB" in refusal(baseline.read_baseline, path)
    assert ":2: a line" in refusal(baseline.parse_baseline, HEADER + "a" + " " * 10_000 + "b#", "leaks.txt")
    assert ":2: expected" in refusal(baseline.parse_baseline, HEADER + "a" * 10_000, "leaks.txt")


@pytest.mark.parametrize(
    "entry", ["* | fd | a.py | load_{0}", "* | fd | a{0}.py | load_7", "* | fd | a7.py | load_7 | kept by LOGS[{0}]"]
)
def test_finding_is_compared_with_few_of_many_entries(monkeypatch, entry):
    parsed = baseline.parse_baseline(HEADER + "\n".join(map(entry.format, range(1000))), "leaks.txt")
    frame = Frame("a.py" if "| a.py" in entry else "a7.py", 1, "load_7")
    counts = (Count(slot=CacheSlot(frame, "LOGS[7]", ("LOGS", "LOGS[7]"), "cache")),)
    finding = Finding("fd", "fail", Owner("test", "t.py::test"), "", "file", frame, (frame,), counts=counts)
    compared, has_place_of = [], Entry.has_place_of
    monkeypatch.setattr(Entry, "has_place_of", lambda entry, item: compared.append(entry) or has_place_of(entry, item))
    assert parsed.accepting(*items_of([finding]))
    assert len(compared) == 1


def test_unknown_severity():
    with pytest.raises(ValueError, match="'fail', 'warn' or 'note', not 'warning'"):
        State("config", dict, severity="warning")
