import sys
import types

import pytest

from pytest_torchguard.system.dict_version import write_counter


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="dicts have no counter any more")
@pytest.mark.parametrize("owner", [types.ModuleType("module"), type("Class", (), {})], ids=["module", "class"])
def test_the_counter_changes_with_each_write_and_with_no_read(owner):
    counter, counts = write_counter(vars(owner)), []
    for value in range(100):  # often enough for the interpreter to specialise the assignment
        owner.attribute = value
        counts.append(counter.value)
        assert (owner.attribute, counter.value) == (value, counts[-1])
    assert len(set(counts)) == 100


@pytest.mark.skipif(sys.version_info < (3, 14), reason="dicts still have a counter")
def test_a_python_without_the_counter_is_noticed():
    assert write_counter({}) is None
