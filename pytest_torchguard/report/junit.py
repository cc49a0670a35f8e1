"""Adding exit findings to the JUnit file, which pytest finished before they were known."""

import re
import xml.etree.ElementTree as ET
from pathlib import Path

from pytest_torchguard.model import Finding
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.report.message import headline, messages
from pytest_torchguard.system.files import write_atomically


def _address(nodeid: str) -> tuple[str, str]:
    """The `classname` and `name` that pytest gives a test."""
    path, bracket, parameters = nodeid.partition("[")
    names = path.split("::")
    names[0] = re.sub(r"\.py$", "", names[0].replace("/", "."))
    return ".".join(names[:-1]), names[-1] + bracket + parameters


def amend_junit(path: Path, findings: list[Finding], settings: Settings) -> None:
    root = ET.parse(path).getroot()
    suite = next(root.iter("testsuite"))

    def count(total: str, change: int) -> None:
        suite.set(total, str(int(suite.get(total, "0")) + change))

    def find(nodeid: str) -> ET.Element | None:
        classname, name = _address(nodeid)
        # endswith, because of --junit-prefix
        found = (case for case in suite.iter("testcase") if case.get("classname", "").endswith(classname))
        return next((case for case in found if case.get("name") == name), None)

    by_case: dict[ET.Element | None, list[Finding]] = {}
    for finding in findings:
        by_case.setdefault(find(finding.owner.name) if finding.owner.type == "test" else None, []).append(finding)
    for case, own in by_case.items():
        tag = "error" if case is None else "failure"
        if case is None:
            case = ET.SubElement(suite, "testcase", classname="torchguard", name="interpreter_exit", time="0")
            count("tests", 1)
        for skipped in case.findall("skipped"):
            case.remove(skipped)
            count("skipped", -1)
        if (element := case.find(tag)) is None:
            element = ET.Element(tag, message=headline(own[0]))
            case.insert(0, element)
            count(f"{tag}s", 1)
        element.text = "\n\n".join(filter(None, [element.text, messages(own, settings)]))
    write_atomically(path, '<?xml version="1.0" encoding="utf-8"?>' + ET.tostring(root, encoding="unicode"))
