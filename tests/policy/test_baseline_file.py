import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.kinds import KINDS
from pytest_torchguard.policy.baseline import Baseline, read_baseline
from pytest_torchguard.policy.entries import ANY_COUNT, UNCOUNTED, Entry
from pytest_torchguard.policy.rules import BadInput

SAMPLE = (Path(__file__).parents[1] / "samples/baseline-1.txt").read_text()
SAMPLE_2 = (Path(__file__).parents[1] / "samples/baseline-2.txt").read_text()
SAMPLE_3 = (Path(__file__).parents[1] / "samples/baseline-3.txt").read_text()
ENTRIES = [
    Entry("*", "dataloader", "tests/data.py", "cached_loader"),
    Entry("tests/test_a.py::TestLogs::test_scalar", "thread", "tests/test_a.py", "test_scalar"),
    Entry("tests/test_b|c.py::test_exit", "exit", "-", "crash"),
]


def read(folder, data):
    (folder / "known.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_baseline(folder / "known.txt")


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "  \n\n\t"),
        SAMPLE.replace(" | ", "|").replace("thread|", "Thread|").rstrip(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE + SAMPLE,
    ],
    ids=["plain", "crlf", "spaces", "retyped", "bom", "utf-16", "joined"],
)
def test_format_1_as_people_save_it(tmp_path, data):
    assert list(read(tmp_path, data).entries) == ENTRIES


def test_format_2(tmp_path):
    details = "kept by cached_loader('train')", "through tensorboard", ""
    expected = [entry._replace(detail=detail) for entry, detail in zip(ENTRIES, details, strict=True)]
    assert list(read(tmp_path, SAMPLE_2).entries) == expected


@pytest.mark.parametrize("text", [SAMPLE_3, SAMPLE_3.replace("1 default_dtype (w", "1  default_dtype(W")])
def test_format_3(tmp_path, text):
    assert [entry[4:] for entry in read(tmp_path, text).entries] == [
        ("kept by cached_loader('train')", "dataloader", False, 1),
        ("through tensorboard", "thread", False, ANY_COUNT),
        ("", "", False, UNCOUNTED),
        ("", "default_dtype", True, 1),
    ]


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_2, SAMPLE_3], ids=["format 1", "format 2", "format 3"])
def test_rewriting_changes_nothing_but_the_format(tmp_path, sample):
    read(tmp_path, sample).write(tmp_path / "known.txt")
    assert (tmp_path / "known.txt").read_text() == re.sub("format [12]", "format 3", sample)


def test_format_1_takes_an_entry_with_a_fifth_column(tmp_path):
    baseline = read(tmp_path, SAMPLE)
    baseline.update([Entry("z", "fd", "z.py", "z", "through lmdb")], [])
    baseline.write(tmp_path / "known.txt")
    expected = SAMPLE.replace("format 1", "format 3") + "z | fd | z.py | z | through lmdb\n"
    assert (tmp_path / "known.txt").read_text() == expected


def test_comments_outlive_their_entry_and_go_to_no_other(tmp_path):
    baseline = read(tmp_path, SAMPLE)
    baseline.update([], ENTRIES[1:2])
    baseline.write(tmp_path / "known.txt")
    assert (tmp_path / "known.txt").read_text().splitlines()[-3:] == [
        "# These comments were for entries that an update has removed:",
        "# Goes away with the next logger release.",
        "# flush thread",
    ]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (SAMPLE + "<<<<<<< HEAD\n", ":7: .*merge conflict"),
        (SAMPLE + "a | fd | b\n", ":7: expected 'owner"),
        (SAMPLE + "a | treads | b | c\n", ":7: .*Did you mean 'thread'"),
        (SAMPLE.replace("format 1", "format 4"), ":2: .*newer"),
        (SAMPLE + "a | fd | b | c | ask Kim\n", ":7: a fifth column"),
        (SAMPLE + "a | fd | b | c | -1 file\n", ":7: a fifth column is a count"),
        (SAMPLE + "a | fd | b | c | through x | 1 file\n", ":7: expected 'owner"),
        (SAMPLE.encode() + b"\xff\n", ":7: .*UTF-8"),
        ("import this\n", ":1: a baseline begins with"),
    ],
)
def test_damage_is_named_with_its_line(tmp_path, data, error):
    with pytest.raises(BadInput, match=f"known.txt{error}"):
        read(tmp_path, data)


FIELD = st.text(st.characters(codec="utf-8"), min_size=1)
DETAIL = st.just("") | FIELD.map("kept by {}".format)
PLACE = FIELD, st.sampled_from(list(KINDS)), FIELD, FIELD, DETAIL
AMOUNT = FIELD | st.just("a (warning)"), st.booleans(), st.integers(0, 10**9) | st.just(ANY_COUNT)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.builds(Entry, *PLACE, *AMOUNT) | st.tuples(*PLACE).map(lambda p: Entry(*p)),
        max_size=5,
        unique_by=lambda e: e.key,
    )
)
def test_any_names_survive_a_round_trip(tmp_path_factory, entries):
    path, baseline = tmp_path_factory.getbasetemp() / "round-trip.txt", Baseline()
    baseline.update(entries, [])
    baseline.write(path)
    assert list(read_baseline(path).entries) == sorted(entries)
