import pytest

COLLECTORS = """
    import subprocess, threading
    KEPT = []

    class Collector:
        def __init__(self):
            self.log = open(__file__)
            self.reader = threading.Thread(target=threading.Event().wait, name="reader", daemon=True)
            self.reader.start()
            self.workers = [subprocess.Popen(["sleep", "60"])]

    def test_it():
        KEPT.extend([Collector(), Collector()])
        KEPT.append(open(__file__))
"""


@pytest.mark.linux
@pytest.mark.parametrize("flags", [(), ("--torchguard-report-only",)], ids=["failure", "summary"])
def test_what_one_object_keeps_is_one_message_led_by_its_processes(suite, flags):
    result = suite.write(COLLECTORS).guarded(*flags)
    headlines = [line.partition(" (")[0] for line in result.output.splitlines() if line.startswith("torchguard[")]
    assert headlines == [
        "torchguard[process]: 2 child processes are still running",
        "torchguard[fd]: 1 file is still open",
    ]
    assert "2 threads are still running ('reader'), started at test_it.py:8 in __init__" in result.output
    assert 'allow=["process:sleep*", "thread:reader", "fd:*/test_it.py"]' in result.output
    assert len(result.findings) == 4


def test_thread_pool_has_its_own_name_and_size(suite):
    suite.write("from multiprocessing.pool import ThreadPool\nKEPT = []\ndef test_it(): KEPT.append(ThreadPool(4))")
    (finding,) = suite.guarded().findings
    assert finding["summary"].startswith("4 ThreadPool workers are still running")
    assert "3 threads" in finding["details"]["also holds"]


def test_summary_says_what_a_finding_without_a_line_is(suite):
    pytest.importorskip("lmdb")
    result = suite.write("import lmdb\nKEPT = []\ndef test_it(): KEPT.append(lmdb.open('reader'))").guarded()
    (line,) = [line for line in result.output.splitlines() if line.startswith("    1 fail")]
    assert "files are still open" in line
    assert ".mdb" in line
