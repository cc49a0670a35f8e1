import os
import pickle
import shutil
import subprocess

import pytest

from pytest_torchguard.system.log import Log, Mailbox


def test_each_reader_gets_each_record_once(tmp_path):
    writer, early, late = (Log(str(tmp_path / "log")) for _ in range(3))
    assert early.unread() == []
    writer.append("first")
    assert early.unread() == ["first"]
    writer.append({"second": 2})
    assert (early.unread(), early.unread(), late.unread()) == ([{"second": 2}], [], ["first", {"second": 2}])


def test_half_written_record_waits_for_its_end(tmp_path):
    log, data = Log(str(tmp_path / "log")), pickle.dumps("first") + pickle.dumps(["second"] * 9)
    read = []
    for length in range(len(data) + 1):
        (tmp_path / "log").write_bytes(data[:length])
        read += log.unread()
    assert read == ["first", ["second"] * 9]


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_unnamed_log_is_shared_with_forks():
    log = Log.unnamed()
    if (pid := os.fork()) == 0:
        try:
            log.append("from the fork")
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert log.unread() == ["from the fork"]
    log.close()


def test_it_never_writes_to_a_file_that_has_taken_its_descriptors_number(tmp_path):
    log = Log(str(tmp_path / "log"))
    log.keep_open()
    with open(tmp_path / "users", "wb") as file:
        number = os.dup2(file.fileno(), log._kept.fd)
    log.append("record")
    log.close()
    os.close(number)  # it would raise if the log had closed it
    assert ((tmp_path / "users").read_bytes(), log.unread()) == (b"", ["record"])


def test_mailbox_knows_which_tests_are_running(tmp_path):
    mailbox = Mailbox(str(tmp_path))
    for fields in ("a",), ("b",), ("a", "passed"):
        mailbox.post("tests", fields)
    assert (list(mailbox.tests()), mailbox.running_tests()) == (["a", "b"], ["b"])


def test_mailbox_is_removed_though_workers_post_meanwhile(tmp_path, monkeypatch):
    mailbox = Mailbox.create(Mailbox(str(tmp_path)))
    late, rmdir = [mailbox.create_worker() for _ in range(3)], os.rmdir

    def post_first(path, **options):
        for worker in [each for each in late if each.path.endswith(path)]:
            worker.post("end", 0)
            late.remove(worker)
        rmdir(path, **options)

    monkeypatch.setattr(os, "rmdir", post_first)
    mailbox.remove()
    assert (late, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.linux
def test_removal_command_tries_again(tmp_path):
    (parent := tmp_path / "it's $HOME").mkdir()
    mailbox = Mailbox.create(Mailbox(str(parent)))
    (tmp_path / "rm").write_text(f'#!/bin/sh\n[ -e failed ] && exec {shutil.which("rm")} "$@"\n: >failed; exit 1')
    (tmp_path / "rm").chmod(0o700)
    subprocess.run(mailbox.removal_command(), cwd=tmp_path, env={"PATH": str(tmp_path)}, check=True)
    assert ((tmp_path / "failed").exists(), list(parent.iterdir())) == (True, [])
