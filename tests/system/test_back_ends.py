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


COUNT = """
import os
from pytest_torchguard.system.linux import Linux

system = Linux()
{change}
assert system.count_descriptors() == len(os.listdir("/proc/self/fd")) - 1
"""


@pytest.mark.parametrize("change", ["os.dup(1)", "os.close(1)", "os.closerange(3, 99)"])
def test_descriptor_count_is_right_even_after_ours_were_closed(suite, change):
    assert suite.command(sys.executable, "-c", COUNT.format(change=change)).status == 0


def test_psutil_start_time_may_be_rounded_down_by_over_a_second(monkeypatch):
    started = psutil.Process().create_time()
    monkeypatch.setattr(unmocked, "time", lambda: started + 0.999 + 0.01)
    assert Portable().now()[0] <= started
