from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_torchguard.tracking.globs import name_glob, path_glob


@pytest.mark.parametrize(
    ("path", "glob"),
    [
        ("/tmp/pytest-3/shard7.bin", "*/shard*.bin"),
        ("/tmp/tmpab_defgh.pt", "*/tmp*.pt"),
        ("/runs/3fa85f64-ab17-4562-b3fc-2c963f66afa6.log", "*/*.log"),
        ("/data/[train].csv", "*/[[]train].csv"),
        ("C:\\data\\train.csv", "*\\train.csv"),
        ("sleep", "sleep"),
    ],
)
def test_what_changes_between_runs_becomes_a_star(path, glob):
    assert path_glob(path) == glob


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("ab1f9-_.*?[]/\\tmp "))
def test_a_glob_matches_the_name_that_it_came_from(name):
    assert fnmatchcase(name, name_glob(name))
    assert fnmatchcase(name, path_glob(name))
