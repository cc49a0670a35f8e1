"""Print the tables of docs/performance.md and docs/comparison.md."""

import argparse
import json
import os
import re
import shlex
import statistics
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import workloads
from runner import CHECKERS, OURS, project, run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import SCENARIOS, expectations

SCORED = ("fd", "process", "thread", "shm", "fixtures", "dataloader", "state", "checkpoint", "teardown")


def spread(values):
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def ratio(source, args, pairs, measure=run):
    """The median of interleaved pairs, with the quartiles. Which of a pair goes first alternates."""
    with project(source) as folder:
        run(folder, *args)  # fills the bytecode caches
        ratios = []
        for pair in range(pairs):
            order = [args, ()] if pair % 2 else [(), args]
            seconds = {each: measure(folder, *each) for each in order}
            ratios.append(seconds[args] / seconds[()])
    return spread(ratios)


def probed(folder, *args):
    with tempfile.NamedTemporaryFile() as file:
        os.environ["PROBE_FILE"] = file.name
        seconds = run(folder, "-pprobe", *args, statuses=(0, 1))
        return {**json.load(file), "seconds": seconds}


def speed(options):
    for title, source in [
        ("2,000 empty tests", workloads.empty()),
        ("The same with 1,000 descriptors open", workloads.with_descriptors()),
        ("Tests heavy in `copy.deepcopy`", workloads.deepcopy()),
        ("Tests heavy in small tensors", workloads.tensors()),
        ("Tests that only `open` files", workloads.opens()),
        ("One test that imports torch", workloads.imports_torch()),
    ]:
        yield title, ratio(source, OURS, options.pairs)


def off(options):
    """Too small for a ratio of wall times, so the plugin's hooks and imports are timed in the process."""
    with project(workloads.empty()) as folder, tempfile.NamedTemporaryFile("r") as file:
        os.environ["PROBE_FILE"] = file.name
        shares = []
        for _ in range(options.pairs):
            seconds = run(folder, "-poff_share", "-ptorchguard")
            shares.append(seconds / (seconds - float(Path(file.name).read_text())))
    yield "Installed and off", f"{statistics.median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})"


def real(options):
    if options.suite:
        result = probed(options.suite, *OURS, "--probe-own-time", *shlex.split(options.suite_args))
        share = result["seconds"] / (result["seconds"] - result["own"])
        yield f"{len(result['ends'])} tests in {options.suite.name}", f"{share:.3f}"


def per_test(ends):
    return (ends[-1] - ends[0]) / (len(ends) - 1) * 1e3


def scale(options):
    for count in 2_000, 20_000:
        with project(workloads.empty(count)) as folder:
            bare, ours = probed(folder), probed(folder, *OURS)
        times = f"{per_test(ours['ends']):.2f} ms a test (bare: {per_test(bare['ends']):.2f})"
        yield f"{count:,} empty tests", f"{times}, {ours['peak_mb'] - bare['peak_mb']:.0f} MB more than bare"
    with project(workloads.leaking()) as folder:
        ends = probed(folder, *OURS)["ends"]
    yield "500 leaking tests", f"{per_test(ends[:100]):.0f} ms each at first, {per_test(ends[-100:]):.0f} ms at last"
    with project(workloads.big_heap()) as folder:
        yield "A leak among a million objects", f"{probed(folder, *OURS, '--probe-own-time')['own']:.1f} s"

    from pytest_torchguard.policy.baseline import read_baseline

    lines = (f"tests/test_{n // 50}.py::test_{n} | fd | tests/test_{n // 50}.py | test_{n}\n" for n in range(100_000))
    with project("torchguard baseline, format 1\n" + "".join(lines)) as folder:
        start = time.perf_counter()
        read_baseline(folder / "test_it.py")
        yield "Reading 100,000 baseline entries", f"{time.perf_counter() - start:.1f} s"


def others(options):
    """Few tests, because two of the checkers would take minutes for 2,000. So start-up is left out."""

    def in_tests(folder, *args):
        return per_test(probed(folder, *args)["ends"])

    for name, args in CHECKERS.items():
        sources = workloads.empty(options.tests), workloads.with_descriptors(options.tests)
        yield name, *(ratio(source, args, options.pairs, in_tests) for source in sources)


def scores(options):
    """A test counts as flagged if JUnit shows it as failed or in error. Warnings and fixtures are left out."""
    for name, args in CHECKERS.items():
        caught = leaking = accused = clean = 0
        for scenario in SCORED:
            source = (SCENARIOS / f"{scenario}.py").read_text()
            labels = {owner: severity for owner, severity, _, _ in expectations(source)}
            with project(source) as folder:
                run(folder, *args, "--junitxml=junit.xml", statuses=None)
                cases = list(ET.parse(folder / "junit.xml").iter("testcase"))
            names = {case.get("name") for case in cases if not re.match("test_fails_", case.get("name"))}
            # An error that names a leaking fixture is no accusation of the test that it appears under.
            flagged = {
                case.get("name")
                for case in cases
                for verdict in (*case.iter("failure"), *case.iter("error"))
                if "\n  fixture  " not in (verdict.text or "")
            }
            guilty = {test for test in names if labels.get(test) == "fail"}
            innocent = names - labels.keys()
            caught, leaking = caught + len(guilty & flagged), leaking + len(guilty)
            accused, clean = accused + len(innocent & flagged), clean + len(innocent)
        yield name, f"{caught} of {leaking}", f"{accused} of {clean}"


TABLES = {
    "speed": (speed, "Work", "Guarded ÷ bare"),
    "off": (off, "Work", "Whole time ÷ time outside the plugin"),
    "real": (real, "Work", "Whole time ÷ time outside the plugin"),
    "scale": (scale, "Work", "Cost"),
    "others": (others, "Checker", "Empty tests", "With 1,000 descriptors"),
    "scores": (scores, "Checker", "Leaking tests failed", "Clean tests failed"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; default: all")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--tests", type=int, default=50, help="tests for the table of other checkers")
    parser.add_argument("--suite", type=Path, help="the folder of a real project, for the table `real`")
    parser.add_argument("--suite-args", default="", help="its pytest arguments")
    options = parser.parse_args()
    if unknown := set(options.tables) - TABLES.keys():
        parser.error(f"no such table: {', '.join(unknown)}")
    for name in options.tables or TABLES:
        rows, *columns = TABLES[name]
        print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        for row in rows(options):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
