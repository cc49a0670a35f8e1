import sys

import pytest

IMPORTS_THEN_LEAKS = """
import importlib
KEPT = []

def test_imports_and_leaks():
    {statement}
    KEPT.append(open(__file__))

def test_leaks_later():
    KEPT.append(open(__file__))
"""
BOTH_FAIL = [("test_imports_and_leaks", "fail", "fd"), ("test_leaks_later", "fail", "fd")]
KEEPS_A_FILE = "import io\nFILE = io.FileIO(__file__)\n"


@pytest.mark.parametrize(
    "statement",
    [
        "import package.part",
        "importlib.import_module('package.part')",
        "import importing_itself",
        "__import__('pytest').raises(ZeroDivisionError, importlib.import_module, 'package.broken')",
    ],
)
def test_an_import_owns_what_it_makes_and_nothing_after_it(suite, statement):
    suite.write(KEEPS_A_FILE, "package/__init__.py").write(KEEPS_A_FILE, "package/part.py")
    suite.write("1 / 0", "package/broken.py").write("", "importing_itself/part.py")
    suite.write(
        "import importlib\nimportlib.import_module(__name__)\nimportlib.import_module('.part', __name__)\n"
        + KEEPS_A_FILE,
        "importing_itself/__init__.py",
    )
    result = suite.write(IMPORTS_THEN_LEAKS.format(statement=statement)).guarded()
    assert (result.verdicts, result.report["switched_off"]) == (BOTH_FAIL, {})


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_owns_what_it_makes(suite):
    suite.write(KEEPS_A_FILE, "package/__init__.py").write(KEEPS_A_FILE, "package/part.py")
    suite.write("lazy import package.part" + IMPORTS_THEN_LEAKS.format(statement="package.part.FILE"))
    assert suite.guarded().verdicts == BOTH_FAIL


def test_an_unknown_import_lock_is_reported_and_leaks_are_still_found(suite):
    suite.write("from pytest_torchguard.system import imports\nimports._LOCK_MANAGERS = ()", "conftest.py")
    suite.write("", "package/__init__.py").write("", "package/part.py")
    result = suite.write(IMPORTS_THEN_LEAKS.format(statement="import package.part")).guarded()
    assert result.verdicts == BOTH_FAIL
    assert list(result.report["switched_off"]) == ["import tracking"]
    assert "this Python imports modules in a way" in result.output
