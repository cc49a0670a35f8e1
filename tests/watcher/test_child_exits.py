import os
import subprocess
import sys

import pytest

from pytest_torchguard.exit.records import ExitManifest
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.watcher import exiting


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def is_ended(pid, timeout, folder, monkeypatch):
    ended, mailbox = [], Mailbox(str(folder))
    monkeypatch.setattr(exiting, "_end_hang", lambda pid, *args: ended.append(pid))
    mailbox.post("manifest", ExitManifest(0, timeout))
    mailbox.post("exiting children", (pid, mailbox))
    exiting.ChildExits(mailbox).end_those_that_hang()
    return ended == [pid]


@pytest.mark.parametrize(("timeout", "expected"), [(-1, True), (600, False)])
def test_a_child_is_ended_only_after_its_time(child, timeout, expected, tmp_path, monkeypatch):
    assert is_ended(child.pid, timeout, tmp_path, monkeypatch) is expected


def test_a_pid_that_is_no_descendant_is_left_alone(tmp_path, monkeypatch):
    """A child in a container announces a pid that stands for another process here."""
    assert not is_ended(os.getppid(), -1, tmp_path, monkeypatch)
