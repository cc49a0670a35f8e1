import multiprocessing
import os
import threading

import pytest
import torch
from torch import save

FORK = multiprocessing.get_context("fork")
KEPT = []


class Pickled:
    """Calls a function in the middle of a save."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return int, ()


def in_parallel(kind, function, *paths):
    state = Pickled(FORK.Barrier(len(paths)).wait)
    savers = [kind(target=function, args=(state, path)) for path in paths]
    for saver in savers:
        saver.start()
    for saver in savers:
        saver.join()
    return savers


def save_by_name(state, path):
    save(state, path)  # expect fail checkpoint of test_two_threads_on_one_path


def save_to_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)  # expect fail checkpoint of test_two_forks_on_one_path


def test_two_threads_on_one_path(tmp_path):
    in_parallel(threading.Thread, save_by_name, tmp_path / "a", tmp_path / "a")


def test_two_forks_on_one_path(tmp_path):
    in_parallel(FORK.Process, save_to_file, tmp_path / "a", tmp_path / "a")


def test_two_forks_on_two_paths(tmp_path):
    in_parallel(FORK.Process, save_to_file, tmp_path / "a", tmp_path / "b")


def test_one_save_after_another(tmp_path):
    for zipped in True, False, True:
        save(1, tmp_path / "a", _use_new_zipfile_serialization=zipped)


def test_writer_kept(tmp_path):
    KEPT.append(torch._C.PyTorchFileWriter(str(tmp_path / "a")))  # expect fail checkpoint


def test_writer_dropped(tmp_path):
    torch._C.PyTorchFileWriter(str(tmp_path / "a"))


def die_in_save(path):
    save(Pickled(lambda: os._exit(1)), path)  # expect warn checkpoint of test_saver_dies


def test_saver_dies(tmp_path):
    (saver,) = in_parallel(FORK.Process, lambda state, path: die_in_save(path), tmp_path / "a")
    assert saver.exitcode == 1


def test_saver_dies_and_the_file_is_saved_again(tmp_path):
    (saver,) = in_parallel(FORK.Process, lambda state, path: die_in_save(path), tmp_path / "a")
    assert saver.exitcode == 1
    save(1, tmp_path / "a")


def test_save_raises(tmp_path):
    with pytest.raises(ZeroDivisionError):
        save(Pickled(lambda: 1 / 0), tmp_path / "a")  # expect warn checkpoint


def test_save_while_handling_an_error(tmp_path):
    try:
        raise KeyError
    except KeyError:
        save(1, tmp_path / "a")


def test_damaged_on_purpose(tmp_path):
    save(torch.ones(99), tmp_path / "a")
    os.truncate(tmp_path / "a", 100)
