import xml.etree.ElementTree as ET

import pytest

RAISES_AT_EXIT = """
import atexit

def fail():
    raise ValueError("<&\\x00\\x1b\\ud800\\ufffe]]>")
"""


@pytest.mark.linux
@pytest.mark.parametrize(
    ("flags", "prefix"),
    [((), ""), (("--junit-prefix=ci.gpu", "-ojunit_family=xunit1", "-ojunit_logging=all"), "ci.gpu.")],
    ids=["default", "other options"],
)
def test_exit_fails_the_right_one_of_tests_with_one_name(suite, flags, prefix):
    innocent = "def test_forward(): pass"
    suite.write(innocent, "gpu/test_model.py").write(innocent, "test_model/TestGpu.py")
    in_a_class = "class TestGpu:\n    def test_forward(self): atexit.register(lambda: 1 / 0)\n"
    suite.write(f"{RAISES_AT_EXIT}{in_a_class}def test_forward(): atexit.register(fail)", "test_model.py")
    suite.guarded("--import-mode=importlib", "test_model.py", "test_model/TestGpu.py", "gpu", *flags)

    junit = ET.parse(suite.path / "junit.xml").find("testsuite")
    assert [(case.get("classname"), case.find("failure") is not None) for case in junit] == [
        (f"{prefix}test_model.TestGpu", True),
        (f"{prefix}test_model", True),
        (f"{prefix}test_model.TestGpu", False),
        (f"{prefix}gpu.test_model", False),
    ]
    assert (junit.get("tests"), junit.get("failures")) == ("4", "2")


@pytest.mark.linux
def test_exit_fails_a_skipped_test_whose_name_xml_cannot_hold(suite):
    suite.ini("disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true")
    suite.write(f"""{RAISES_AT_EXIT}
import pytest

@pytest.mark.parametrize("text", ["a::b/c.py[\\ufffe"])
def test_it(text):
    atexit.register(fail)
    pytest.skip()
""")
    result = suite.guarded()
    assert (result.junit("failure"), result.junit("skipped")) == (["test_it[a::b/c.py[#xFFFE]"], [])
    junit = ET.parse(suite.path / "junit.xml").find("testsuite")
    assert (junit.get("tests"), junit.get("failures"), junit.get("skipped")) == ("1", "1", "0")
