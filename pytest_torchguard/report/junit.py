"""The JUnit file: adding later findings to the one that pytest wrote, or writing it for a run that was cut short."""

import re
import xml.etree.ElementTree as ET

from pytest_torchguard.model import Finding, JUnitFile, TestRecord, grouped, without_group
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.message import headline, messages
from pytest_torchguard.system.files import write_atomically

_NOT_IN_XML = "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff]"
_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_TOTALS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def _escaped(text: str) -> str:
    """What XML can't hold is spelt as pytest spells it, so that the names of tests match."""
    return re.sub(_NOT_IN_XML, lambda found: f"#x{ord(found[0]):02X}", text)


def _add_text(element: ET.Element, text: str) -> None:
    element.text = "\n\n".join(filter(None, [element.text, _escaped(text)]))


class _Suite:
    """A <testsuite> whose totals are kept right."""

    def __init__(self, root: ET.Element, file: JUnitFile) -> None:
        self._root = root
        self._suite = next(root.iter("testsuite"))
        self._file = file

    def _count(self, total: str, change: int) -> None:
        self._suite.set(total, str(int(self._suite.get(total, "0")) + change))

    def _address(self, nodeid: str) -> tuple[str, str]:
        """The `classname` and `name` that pytest gives a test."""
        path, _, rest = nodeid.partition("::")
        inside, bracket, parameters = rest.partition("[")
        module = path.replace("/", ".").removesuffix(".py")
        *classes, name = [module, *inside.split("::")] if rest else [module]
        prefix = [self._file.prefix] if self._file.prefix else []
        return ".".join(prefix + classes), _escaped(name + bracket + parameters)

    def add_case(self, nodeid: str | None, seconds: float = 0) -> ET.Element:
        """Without a node id, the case stands for the run as a whole."""
        classname, name = self._address(nodeid) if nodeid else ("torchguard", "interpreter_exit")
        self._count("tests", 1)
        return ET.SubElement(self._suite, "testcase", classname=_escaped(classname), name=name, time=f"{seconds:.3f}")

    def case_of(self, nodeid: str, tests: list[str]) -> ET.Element:
        address = self._address(nodeid)
        cases = [case for case in self._suite.iter("testcase") if (case.get("classname"), case.get("name")) == address]
        # `a/b.py::test` and `a.py::b::test` have one address. Only their order tells them apart.
        namesakes = [test for test in tests if self._address(test) == address]
        if nodeid in namesakes and len(cases) == len(namesakes):
            return cases[namesakes.index(nodeid)]
        return cases[-1] if cases else self.add_case(nodeid)  # a test can rename its own case

    def mark(self, case: ET.Element, tag: str, summary: str, text: str) -> None:
        for skipped in case.findall("skipped"):
            case.remove(skipped)
            self._count("skipped", -1)
        if (element := case.find(tag)) is None:
            element = ET.Element(tag, message=_escaped(summary))
            case.insert(len(case.findall("properties")), element)
            self._count(_TOTALS[tag], 1)
        _add_text(element, text)

    def write(self) -> None:
        xml = ET.tostring(self._root, encoding="unicode")
        write_atomically(self._file.path, f'<?xml version="1.0" encoding="utf-8"?>{xml}')


def amend_junit(file: JUnitFile, findings: list[Finding], tests: list[str], settings: Settings) -> None:
    """Fail the test of each finding. `tests` are all that ran, in order."""
    suite = _Suite(ET.parse(file.path).getroot(), file)
    by_test = grouped(findings, lambda finding: finding.owner.name if finding.owner.type == "test" else None)
    for test, own in by_test.items():
        case = suite.case_of(test, tests) if test else suite.add_case(None)
        suite.mark(case, "failure" if test else "error", headline(own[0]), messages(own, settings))
    suite.write()


def add_order_notes(file: JUnitFile, notes: list[Finding], tests: list[str], settings: Settings) -> None:
    """Each goes below its victim's failure, or into its output if it has passed. No total changes."""
    suite, in_the_run = _Suite(ET.parse(file.path).getroot(), file), {without_group(test): test for test in tests}
    for note in notes:
        case = suite.case_of(in_the_run[note.victim], tests)
        found = [*case.iter("failure"), *case.iter("error"), *case.iter("system-out")]
        _add_text(found[0] if found else ET.SubElement(case, "system-out"), messages([note], settings))
    suite.write()


def write_junit(file: JUnitFile, tests: list[TestRecord], error: str) -> None:
    """`error` is what went wrong outside any test, if anything did."""
    root, seconds = ET.Element("testsuites"), sum(test.seconds for test in tests)
    totals = dict.fromkeys((*_TOTALS.values(), "tests"), "0")
    ET.SubElement(root, "testsuite", totals, name=_escaped(file.suite_name), time=f"{seconds:.3f}")
    suite = _Suite(root, file)
    for test in tests:
        case = suite.add_case(test.nodeid, test.seconds)
        if tag := _TAGS.get(test.outcome):
            suite.mark(case, tag, test.reason, test.text)
    if error:
        suite.mark(suite.add_case(None), "error", error.partition("\n")[0], error)
    suite.write()


def has_been_written(file: JUnitFile) -> bool:
    """Whether the file is whole, and newer than `old_mtime`."""
    if not file.path.is_file() or file.path.stat().st_mtime_ns == file.old_mtime:
        return False
    try:
        ET.parse(file.path)
    except ET.ParseError:  # pytest died while it wrote the file
        return False
    return True
