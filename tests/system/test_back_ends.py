import contextlib
import errno
import subprocess
import sys

import psutil
import pytest

from pytest_torchguard.system.linux import Linux
from pytest_torchguard.system.portable import Portable
from pytest_torchguard.system.unmocked import unmocked

pytestmark = pytest.mark.linux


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


@pytest.mark.linux
@pytest.mark.parametrize("change", ["os.dup(1)", "os.close(1)", "os.closerange(3, 99)"])
def test_descriptor_count_is_right_even_after_ours_were_closed(suite, change):
    assert suite.command(sys.executable, "-c", COUNT.format(change=change)).status == 0


@pytest.fixture
def system():
    with contextlib.closing(Portable()) as backend:
        yield backend


def test_psutil_start_time_may_be_rounded_down_by_over_a_second(system, monkeypatch):
    started = psutil.Process().create_time()
    monkeypatch.setattr(unmocked, "time", lambda: started + 0.999 + 0.01)
    assert system.now()[0] <= started


def test_psutil_start_times_may_shift_when_the_clock_is_set(system, monkeypatch):
    create_time = psutil.Process.create_time
    monkeypatch.setattr(psutil.Process, "create_time", lambda process: create_time(process) + 3600)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert system.process(child.pid).started <= system.now()[1]


def raising(error):
    def call(*args):
        raise error

    return call


def test_psutil_failing_once_does_not_make_old_children_new(system, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in system.children()
        monkeypatch.setattr(psutil.Process, "children", raising(OSError(errno.ENOMEM, "sysctl(KERN_PROC_ALL)")))
        assert child.pid in system.children()


@pytest.mark.parametrize("error", [psutil.AccessDenied(), psutil.ZombieProcess(1), OSError("sysctl(KERN_PROCARGS2)")])
def test_a_process_with_no_command_line_goes_by_its_name(system, monkeypatch, error):
    monkeypatch.setattr(psutil.Process, "cmdline", raising(error))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert system.command(child.pid) == "cat"


@pytest.mark.parametrize("listdir", [raising(OSError(errno.EMFILE, "")), lambda path: ["0", "1", "2"]])
def test_descriptors_are_found_without_a_listing(system, monkeypatch, listdir):
    with open(__file__) as file, monkeypatch.context() as patch:
        patch.setattr(unmocked, "listdir", listdir)
        assert file.fileno() in system.descriptors()
