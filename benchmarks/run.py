"""Print the tables of README.md here, and those on cost in docs/reference.md."""

import argparse
import functools
import itertools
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
from unittest import mock

import workloads
from runner import BARE, CHECKERS, OURS, project, run
from suites import SUITES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import SCENARIOS, expectations
from kinds.cuda.standin.build import build_driver, torch_is_a_cuda_build

SCORED = ("fd", "process", "thread", "shm", "fixtures", "dataloader", "state", "checkpoint", "teardown")


def spread(values, digits=2):
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def interleaved(folder, variants, rounds, measure):
    """Measure bare pytest and each variant once a round, taking turns to go first."""
    order, results = [BARE, *variants], []
    for _ in range(rounds):
        results.append({args: measure(folder, *args) for args in order})
        order.append(order.pop(0))
    return results


def ratios(source, variants, rounds, measure=run):
    with project(source) as folder:
        measure(folder, *OURS)  # fills the bytecode caches
        results = interleaved(folder, variants, rounds, measure)
    return [spread([result[args] / result[BARE] for result in results]) for args in variants]


def probed(folder, *args):
    with tempfile.NamedTemporaryFile() as file:
        os.environ["PROBE_FILE"] = file.name
        seconds = run(folder, "-pprobe", *args, statuses=(0, 1))
        return {**json.load(file), "seconds": seconds}


def speed(options):
    for title, source in [
        ("2,000 empty test functions", workloads.empty_functions()),
        ("Those functions with 1,000 descriptors open", workloads.functions_with_descriptors()),
        ("2,000 empty cases of one function", workloads.empty()),
        ("Those cases with 1,000 descriptors open", workloads.with_descriptors()),
        ("Those cases with torch imported and all state watched", workloads.with_all_state()),
        ("Tests heavy in `copy.deepcopy`", workloads.deepcopy()),
        ("Tests heavy in small tensors", workloads.tensors()),
        ("Tests that only `open` files", workloads.opens()),
        ("Tests that only `open` files for writing", workloads.writes()),
        ("One test that imports torch", workloads.imports_torch()),
    ]:
        yield title, *ratios(source, [OURS], options.pairs)


def leaks(options):
    measure = functools.partial(run, statuses=(0, 1))
    for count, milliseconds in (60, 100), (300, 10):
        title = f"{count} tests of {milliseconds} ms beside idle threads, a third of which leak a file"
        yield title, *ratios(workloads.leaking_beside_idle_threads(count, milliseconds), [OURS], options.pairs, measure)


def growth(options):
    def guarded(folder):
        return run(folder, *OURS, "--torchguard-json=report.json", statuses=(1,))

    def in_leaks(folder):
        ends = probed(folder, *OURS)["ends"]
        return ends[-1] - ends[0]  # the first leak also loads the check's code

    with project(workloads.leaking(101)) as few, project(workloads.leaking(1001)) as many:
        yield "1,000 leaks ÷ 100", spread([in_leaks(many) / in_leaks(few) for _ in range(options.pairs)])

    def in_collections(folder):
        guarded(folder)
        (finding,) = json.loads((folder / "report.json").read_text())["findings"]
        assert finding["holder"] == "test_it.KEPT[0]"
        check, collection = json.loads((folder / "times.json").read_text())
        return check / collection

    for title, old in [
        ("One leak beside a million objects, with its holder ÷ one `gc.collect()` there", False),
        ("The same in a test that has lasted through a collection", True),
    ]:
        with project(workloads.big_heap(old=old)) as folder:
            yield title, spread([in_collections(folder) for _ in range(options.pairs)])


def calls(options):
    runs = []
    with project(workloads.patched_calls()) as folder:
        for _ in range(options.pairs):
            run(folder, *OURS)
            runs.append(json.loads((folder / "times.json").read_text()))
    for name in runs[0]:
        yield f"`{name}`", spread([times[name][0] / times[name][1] for times in runs])


def off(options):
    """Too small for a ratio of wall times, so the plugin's hooks and imports are timed in the process."""
    with project(workloads.empty()) as folder, tempfile.NamedTemporaryFile("r") as file:
        os.environ["PROBE_FILE"] = file.name
        shares = []
        for _ in range(options.pairs):
            seconds = run(folder, "-poff_share", "-ptorchguard")
            shares.append(seconds / (seconds - float(Path(file.name).read_text())))
    yield "Installed and off", spread(shares, 3)


def children(options):
    """With `--suite`, a real project's multi-process tests."""
    guarded = (*OURS, "--torchguard-children")
    yield "Two spawned ranks that all-reduce", *ratios(workloads.spawned_ranks(), [guarded], options.pairs)
    yield "200 tasks in a pool of two ranks", *ratios(workloads.pooled_ranks(), [guarded], options.pairs)
    yield "20,000 empty tasks in a pool", *ratios(workloads.empty_tasks(), [guarded], options.pairs)
    yield "20 empty scripts", *ratios(workloads.empty_scripts(), [guarded], options.pairs)
    if options.suite:

        def measure(folder, *args):
            return run(folder, *args, *shlex.split(options.suite_args), statuses=(0, 1))

        pairs = interleaved(options.suite, [guarded], options.pairs, measure)
        yield f"Tests in {options.suite.name}", spread([pair[guarded] / pair[BARE] for pair in pairs])


def real(options):
    """Timing the plugin's own functions slows them, so that takes a run of its own."""
    for suite in SUITES if options.projects else ():
        folder, selection = options.projects / suite.folder, shlex.split(suite.args)
        probed(folder, *OURS, "--collect-only", *selection)  # fills the bytecode caches
        pairs = interleaved(folder, [OURS], options.pairs, lambda *args, last=selection: probed(*args, *last))
        timed = probed(folder, *OURS, "--probe-own-time", *selection)
        seconds, outside = statistics.median(pair[BARE]["seconds"] for pair in pairs), timed["seconds"] - timed["own"]
        yield (
            f"{suite.title} ({len(timed['ends']):,} tests, {seconds:.0f} s)",
            spread([pair[OURS]["seconds"] / pair[BARE]["seconds"] for pair in pairs]),
            f"{timed['seconds'] / outside:.2f}",
            f"{1 + timed['collecting'] / outside:.2f}",
        )


def per_test(ends):
    return (ends[-1] - ends[0]) / (len(ends) - 1) * 1e3


def scale(options):
    for count in 2_000, 20_000:
        with project(workloads.empty(count)) as folder:
            pairs = interleaved(folder, [OURS], 5, lambda *args: probed(*args, "--probe-memory"))
        bare, ours = (statistics.median(per_test(pair[args]["ends"]) for pair in pairs) for args in (BARE, OURS))
        memory = statistics.median(pair[OURS]["mb"] - pair[BARE]["mb"] for pair in pairs)
        yield f"{count:,} empty tests", f"{ours:.2f} ms a test (bare: {bare:.2f}), {memory:.0f} MB more than bare"

    from pytest_torchguard.policy.baseline import read_baseline

    lines = (f"tests/test_{n // 50}.py::test_{n} | fd | tests/test_{n // 50}.py | test_{n}\n" for n in range(100_000))
    with project("torchguard baseline, format 1\n" + "".join(lines)) as folder:
        start = time.perf_counter()
        read_baseline(folder / "test_it.py")
        yield "Reading 100,000 baseline entries", f"{time.perf_counter() - start:.1f} s"


def merge(options):
    """Each report is that of one real run, with its file renamed, so no two share a test or a finding."""
    measured = "import resource, pytest_torchguard.__main__ as command; command.main(); "
    measured += "open('peak', 'w').write(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))"
    flags = "--baseline=known.txt", "--update-baseline", "--json=all.json", "--html=all.html"
    with project(workloads.seldom_leaking(5000, one_in=100)) as folder:
        run(folder, *OURS, "--torchguard-json=report.json", statuses=(1,))
        report = (folder / "report.json").read_text()
        for count in 20, 200:
            for number in range(count):
                (folder / f"shard-{number}.json").write_text(report.replace("test_it", f"test_{number}"))
            (folder / "known.txt").unlink(missing_ok=True)
            program, added = ("-c", measured, "merge"), f"{count * 50} entries added"
            seconds = run(folder, "shard-*.json", *flags, program=program, prints=added)
            peak = (folder / "peak").read_text()
            yield f"Merging {count} reports of 5,000 tests and 50 leaks each", f"{seconds:.1f} s, {peak} MB"


def in_tests(folder, *args):
    """The time of the median test."""
    return statistics.median(end - start for start, end in itertools.pairwise(probed(folder, *args)["ends"]))


def cuda(options):
    """On the simulated driver. The allocator and its snapshots are host code, which runs as it does with a GPU."""
    if not torch_is_a_cuda_build():
        return

    def measure(folder, *args):
        return in_tests(folder, *args), float((folder / "snapshot.txt").read_text())

    def in_snapshots(pair):
        (guarded, snapshot), (bare, _) = pair[OURS], pair[BARE]
        return (guarded - bare) / snapshot

    with tempfile.TemporaryDirectory() as driver, mock.patch.dict(os.environ, build_driver(Path(driver))):
        for title, in_fixture in [
            ("A clean test beside 2,000 live device tensors", False),
            ("That test with a tensor from a function fixture", True),
        ]:
            with project(workloads.beside_device_tensors(in_fixture=in_fixture)) as folder:
                yield title, spread(map(in_snapshots, interleaved(folder, [OURS], options.pairs, measure)))


def others(options):
    """Few tests, because two of the checkers would take minutes for 2,000. So it compares the median test."""
    for title, workload in [
        ("Empty", workloads.empty),
        ("Empty, with 1,000 descriptors", workloads.with_descriptors),
        ("`copy.deepcopy`", workloads.deepcopy),
        ("Small tensors", workloads.tensors),
        ("`open`", workloads.opens),
    ]:
        yield title, *ratios(workload(options.tests), CHECKERS.values(), options.pairs, in_tests)


def order(options):
    """From the start of a red run to the polluter's name."""
    ours, polluter, victim = (*OURS, "--torchguard-bisect"), "test_it.py::test_500", "test_later.py::test_victim"
    theirs = str(Path(sys.executable).with_name("detect-test-pollution")), f"--failing-test={victim}", "--tests=."

    def measure(folder, *args):
        if args == ours:
            return run(folder, *args, statuses=(1,), prints=f"{victim} passes alone, and fails after {polluter}")
        return run(folder, *BARE, statuses=(1,)) + run(folder, program=theirs, prints=f"polluting test is: {polluter}")

    with project(workloads.polluting()) as folder:
        (folder / "test_later.py").write_text(workloads.VICTIM)
        run(folder, *OURS, statuses=(1,))  # fills the bytecode caches
        pairs = interleaved(folder, [ours], options.pairs, measure)
    seconds = (spread([pair[args] for pair in pairs], 1) for args in (ours, BARE))
    yield "One polluter among 1,000 torch tests", *seconds, spread([pair[ours] / pair[BARE] for pair in pairs])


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
    "leaks": (leaks, "Work", "Guarded ÷ bare"),
    "growth": (growth, "Work", "Ratio"),
    "calls": (calls, "Patched call", "With 900 descriptors open ÷ with none"),
    "off": (off, "Work", "Whole time ÷ time outside the plugin"),
    "real": (real, "Work", "Guarded ÷ bare", "Whole time ÷ time outside the plugin", "Its full collections alone"),
    "children": (children, "Work", "With children guarded ÷ bare"),
    "scale": (scale, "Work", "Cost"),
    "merge": (merge, "Work", "Cost"),
    "cuda": (cuda, "Work", "The guard's time for each test ÷ one raw snapshot"),
    "order": (order, "Work", "Seconds with `--torchguard-bisect`", "With detect-test-pollution", "Ratio"),
    "others": (others, "Tests", *CHECKERS),
    "scores": (scores, "Checker", "Leaking tests failed", "Clean tests failed"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; default: all")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--tests", type=int, default=50, help="tests for the table of other checkers")
    parser.add_argument("--projects", type=Path, help="the folder with the sources that suites.py names, for `real`")
    parser.add_argument("--suite", type=Path, help="the folder of a real project, for the table `children`")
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
