import contextlib
import subprocess
import sys

import psutil
import pytest

from pytest_torchguard.system.linux import Linux
from pytest_torchguard.system.portable import Portable
from pytest_torchguard.system.unmocked import unmocked


@pytest.mark.parametrize("back_end", [Linux, Portable])
def test_start_time_lies_between_the_clock_before_and_after(back_end):
    with contextlib.closing(back_end()) as system:
        earliest = system.now()[0]
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert earliest <= system.process(child.pid).started <= system.now()[1]


QUIET = """
import os
from pytest_torchguard.system.linux import Linux

system = Linux()
system.count_descriptors()
assert system.is_quiet() == bool(os.stat("/proc/self/fd").st_size)
{change}
assert not system.is_quiet()
"""


@pytest.mark.parametrize("change", ["os.dup(1)", "os.close(1)", "os.fork() or os._exit(0)", "os.closerange(3, 99)"])
def test_what_ends_the_quiet(suite, change):
    assert suite.command(sys.executable, "-c", QUIET.format(change=change)).status == 0


def test_psutil_start_time_may_be_rounded_down_by_over_a_second(monkeypatch):
    started = psutil.Process().create_time()
    monkeypatch.setattr(unmocked, "time", lambda: started + 0.999 + 0.01)
    assert Portable().now()[0] <= started
