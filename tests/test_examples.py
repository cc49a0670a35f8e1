import itertools
import re
import shlex
import shutil
import sysconfig
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "conftest_examples"
NEED_TORCH = {"leaky_loader", "shared_loader", "process_group", "cpu_and_cuda", "two_ranks"}
SUMMARIES = {
    "leaky_loader": "3 tests guarded, 1 leak (1 dataloader); report only",
    "marking_tests": "3 tests guarded, no leaks",
    "guard_a_folder": "1 test guarded, no leaks",
    "shared_loader": "2 tests guarded, no leaks",
    "process_group": "2 tests guarded, no leaks",
    "two_ranks": "3 tests guarded, no leaks",
    "cpu_and_cuda": "2 tests guarded, no leaks",
    "third_party_threads": "1 test guarded, 1 accepted finding (1 thread)",
    "own_state": "2 tests guarded, no leaks, 2 notes (2 state)",
    "ci_gate": "2 tests guarded, 1 accepted finding (1 fd)",
}


def arguments(name):
    if name == "ci_gate":
        workflow = (EXAMPLES / name / ".github/workflows/tests.yml").read_text()
        return ["-pxdist", "-ptimeout", *shlex.split(re.search(r"run: pytest (.*)", workflow)[1])]
    return ["--torchguard", "--torchguard-report-only"] if name == "leaky_loader" else []


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(folder.name, marks=[pytest.mark.torch, pytest.mark.linux] * (folder.name in NEED_TORCH))
        for folder in sorted(EXAMPLES.iterdir())
        if folder.is_dir() and folder.name not in ("test_order", "ci_matrix")
    ],
)
def test_example(suite, name):
    shutil.copytree(EXAMPLES / name, suite.path, dirs_exist_ok=True)
    suite.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = suite.plain(*arguments(name))
    assert result.status == 0
    assert f"torchguard: {SUMMARIES[name]}\n" in result.output
    assert "interpreter exit was clean" in result.output


@pytest.mark.torch
def test_order_example_prints_what_its_readme_shows(suite):
    shutil.copytree(EXAMPLES / "test_order", suite.path, dirs_exist_ok=True)
    command, *shown = re.search(r"```\n(.*?)```", (suite.path / "README.md").read_text(), re.DOTALL)[1].splitlines()
    result = suite.plain(*command.split()[2:])
    assert result.status == 1
    assert [line for line in shown if line.rpartition("pytest ")[2] not in result.output] == []


@pytest.mark.linux
def test_matrix_example_gates_and_updates_by_the_commands_of_its_workflow(suite):
    shutil.copytree(EXAMPLES / "ci_matrix", suite.path, dirs_exist_ok=True)
    workflow = (suite.path / ".github/workflows/tests.yml").read_text()
    axes = {name: values.split(", ") for name, values in re.findall(r"(?m)^ {8}(\w+): \[(.*)]", workflow)}
    axes["os"] = axes["os"][:1]  # here both would be this machine
    test, gate, update = re.findall(r"run: ((?:pytest|torchguard) .*)", workflow)
    suite.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    suite.setenv("PYTEST_ADDOPTS", f"-ptorchguard -ppytest_split.plugin --basetemp={suite.path / '.tmp'}")

    def run_jobs():
        for values in itertools.product(*axes.values()):
            matrix, command = dict(zip(axes, values, strict=True)), test
            for name, value in matrix.items():
                command = command.replace(f"${{{{ matrix.{name} }}}}", value)
            suite.setenv("STORAGE", matrix["storage"])
            assert suite.command("sh", "-c", command).status == 0
        return suite.command("sh", "-c", gate)

    assert run_jobs().output.endswith("the merge of 4 reports passed\n")
    baseline, tests = suite.path / "torchguard-baseline.txt", suite.path / "test_storage.py"
    others = [line for line in baseline.read_text().splitlines() if "test_log_is_writable" not in line]
    tests.write_text(tests.read_text() + "    LOGS.pop().close()\n")
    assert run_jobs().status == 1
    assert (suite.command("sh", "-c", update).status, baseline.read_text().splitlines()) == (0, others)
    assert suite.command("sh", "-c", gate).status == 0
    assert (suite.path / "leaks/all.html").exists()
