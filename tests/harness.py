"""Running a small suite in a subprocess, and reading what it reported."""

import ast
import contextlib
import ctypes
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import psutil
import pytest

from pytest_torchguard.report.stored import parse

SCENARIOS = Path(__file__).parent / "scenarios"
WINDOWS = sys.platform == "win32"
XDIST = ("-p", "xdist", "-n2", "--dist=loadfile")

LEAK = """
KEPT = []

def test_leaks():
    KEPT.append(open(__file__))

def test_clean():
    assert True
"""
LIBC = 'import ctypes; libc = ctypes.CDLL(None); at_exit = lambda call: libc["__cxa_atexit"](call, None, None)'
ABORTED = -signal.SIGABRT
if WINDOWS:
    LIBC, ABORTED = 'import ctypes; libc = ctypes.CDLL("ucrtbase"); at_exit = libc._crt_atexit', 0xC000_0409
ABORT_AT_EXIT = f"{LIBC}; at_exit(libc.abort)"
SLEEP = '[__import__("sys").executable, "-c", "import time; time.sleep(600)"]'
# Not `importorskip`: pytester forgets the modules that a test imports, and a second import of pystack aborts.
needs_pystack = pytest.mark.skipif(not importlib.util.find_spec("pystack"), reason="needs pystack")


@contextlib.contextmanager
def process_group(leader):
    try:
        yield
    finally:
        # SIGTERM lets multiprocessing's resource tracker live to unlink leaked segments.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGTERM)


@contextlib.contextmanager
def windows_job(leader):
    """Windows has no group to signal, but a job holds a process and all that it starts."""
    kernel32 = ctypes.WinDLL("kernel32")
    job = kernel32.CreateJobObjectW(None, None)
    try:
        kernel32.AssignProcessToJobObject(job, int(leader._handle))
        yield
    finally:
        kernel32.TerminateJobObject(job, 1)
        kernel32.CloseHandle(job)


class Result:
    def __init__(self, folder, status, output):
        self.folder = folder
        self.status = status
        self.output = output

    @property
    def report(self):
        data = (self.folder / "report.json").read_bytes()
        parse(data, "report.json")  # whatever a run writes, a merge must be able to read
        return json.loads(data)

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def notes(self):
        return self.report["notes"]

    @property
    def verdicts(self):
        """Each finding and note as (the owner's last name, severity, kind), sorted."""
        found = self.findings + self.notes
        return sorted((f["owner"]["name"].split("::")[-1], f["severity"], f["kind"]) for f in found)

    def junit(self, tag):
        cases = ET.parse(self.folder / "junit.xml").iter("testcase")
        return sorted(case.get("name") for case in cases if case.find(tag) is not None)

    def failure_of(self, test):
        return ET.parse(self.folder / "junit.xml").find(f".//testcase[@name='{test}']/failure").text

    def explanation_of(self, test):
        return self.failure_of(test).partition("- torchguard -")[2]

    @property
    def replays(self):
        return len(re.findall(r"^torchguard: replay \d+", self.output, re.MULTILINE))


class Suite:
    def __init__(self, pytester, monkeypatch):
        self.pytester = pytester
        self.path = pytester.path
        self.setenv = monkeypatch.setenv
        self.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        self.setenv("PYTHONIOENCODING", "utf-8")
        self.setenv("COLUMNS", "100")
        for name in "GITHUB_ACTIONS", "CI", "FORCE_COLOR", "PY_COLORS", "PYTEST_XDIST_WORKER":
            monkeypatch.delenv(name, raising=False)
        self.ini("")

    def write(self, source, name="test_it.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return self

    def like(self, system):
        """Have Linux answer the plugin as that system does."""
        self.setenv("PYTEST_PLUGINS", f"like_{system}")
        return self.write((Path(__file__).parent / f"system/like_{system}.py").read_text(), f"like_{system}.py")

    def ini(self, text):
        return self.write("[pytest]\n" + textwrap.dedent(text), "pytest.ini")

    @contextlib.contextmanager
    def started(self, *command, **options):
        """Afterwards, whatever the command left in its own process group is stopped."""
        with open(self.path / "output.txt", "w") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **options}
            process = self.pytester.popen(command, start_new_session=True, **options)
        try:
            with (windows_job if WINDOWS else process_group)(process):
                yield process
        finally:
            process.wait(60)

    def finish(self, process):
        status = process.wait(240)
        output = (self.path / "output.txt").read_text("utf-8", errors="replace")
        print(output)
        return Result(self.path, status, output)

    def await_end(self, pid):
        """An orphan stays a zombie until init waits for it, which in a container may be never."""
        deadline = time.monotonic() + 60
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"process {pid} is still running"
                time.sleep(0.01)  # some builds of Python have no os.pidfd_open

    def command(self, *command, **options):
        with self.started(*command, **options) as process:
            return self.finish(process)

    def pytest_command(self, *args):
        return sys.executable, "-m", "pytest", "-p", "torchguard", f"--basetemp={self.path / '.tmp'}", *args

    def plain(self, *args):
        """No torchguard flag."""
        return self.command(*self.pytest_command("--junitxml=junit.xml", *args))

    def guarded(self, *args):
        return self.plain("--torchguard", "--torchguard-json=report.json", *args)

    def check_scenario(self, name, *args, unseen=(), unless_skipped=frozenset(), also_failing=frozenset(), edit=str):
        """Run a file from `scenarios`, and require exactly the findings that its comments announce."""
        source = edit((SCENARIOS / f"{name}.py").read_text())
        result = self.write(source, f"test_{name}.py").guarded(*args)
        unseen = {*unseen, *unless_skipped.intersection(result.junit("skipped"))}
        expected = [each for each in expectations(source) if each[0] not in unseen]
        found = [
            (f["owner"]["name"].split("::")[-1], f["severity"], f["kind"], (f["origin"] or {}).get("line", 0))
            for f in result.findings + result.notes
        ]
        assert sorted(found) == sorted(expected)
        assert result.report["switched_off"] == {}
        failing = {owner for owner, severity, _, _ in expected if severity == "fail"}
        tests = {owner for owner in failing if owner.startswith("test_")}
        own_failures = {*also_failing, *re.findall(r"def (test_fails_\w+)", source)}
        assert result.junit("failure") == sorted(tests | own_failures)
        assert bool(result.junit("error")) == bool(failing - tests)
        return result


def expectations(source):
    """Read comments of the form `# expect SEVERITY KIND [of OWNER] [without origin]`, each on its origin line."""
    functions = [
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    expected = []
    for number, line in enumerate(source.splitlines(), 1):
        if found := re.search(r"# expect (\w+) (\w+)(?: of (\w+))?( without origin)?", line):
            severity, kind, owner, no_origin = found.groups()
            owner = owner or next(each.name for each in functions if each.lineno <= number <= each.end_lineno)
            expected.append((owner, severity, kind, 0 if no_origin else number))
    return expected
