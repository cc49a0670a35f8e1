"""`tox -e torch20,torch25,torch29` runs this on older versions of torch."""

import re
from importlib import metadata

import pytest
from harness import SCENARIOS

from pytest_torchguard.kinds import KINDS

pytestmark = [pytest.mark.linux, pytest.mark.torch]


def test_every_row_can_be_used_after_it_was_restored(suite):
    source = (SCENARIOS / "every_row.py").read_text()
    assert {name.split()[0] for name in re.findall(r'^    "(.+?)": ', source, re.MULTILINE)} == set(
        KINDS["state"].check_names()
    )
    result = suite.write(source).guarded("--torchguard-cleanup", "-rs")
    assert (result.junit("failure"), result.junit("error"), result.report["switched_off"]) == ([], [], {})
    changed = set(re.findall(r'name="(test_row\[[^"]*-change\])"', (suite.path / "junit.xml").read_text()))
    found = result.findings + result.notes
    assert {each["owner"]["name"].split("::")[1] for each in found} == changed - set(result.junit("skipped"))
    assert all("undone" in each["details"] and "not undone" not in each["details"] for each in found)
    assert not (result.junit("skipped") and metadata.version("torch").startswith("2.13."))
