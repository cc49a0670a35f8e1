import multiprocessing
import threading

import pytest
import torch
from torch.utils.data import DataLoader


def read_from_a_closed_pipe():
    reader, writer = multiprocessing.Pipe(duplex=False)
    writer.close()
    with reader:
        reader.recv()


class Drains:
    def __init__(self):
        self.reader, writer = multiprocessing.Pipe(duplex=False)
        writer.close()

    def __del__(self):
        with self.reader:
            self.reader.recv()  # expect fail teardown of test_error_in_a_finalizer


def test_error_in_a_finalizer():
    Drains()


def test_error_in_a_thread():
    def stack():
        torch.nn.Linear(2, 2)(torch.ones(3))  # expect fail teardown of test_error_in_a_thread

    thread = threading.Thread(target=stack)
    thread.start()
    thread.join()


def test_error_that_is_caught():
    with pytest.raises(EOFError):
        read_from_a_closed_pipe()


class Unrelated:
    def __del__(self):
        raise KeyError("pytest's business")


def test_error_outside_torch_and_multiprocessing():
    Unrelated()


@pytest.fixture(scope="module")
def batches():
    batches = iter(DataLoader(range(99), batch_size=None, num_workers=1))
    next(batches)
    return batches


def test_stops_a_shared_worker(batches):
    # A worker that dies with this lock makes torch's own shutdown hang.
    with batches._workers_done_event._cond:
        batches._workers[0].terminate()  # expect fail teardown


def test_after_the_death(batches):
    pass


def test_stops_the_worker_of_its_own_loader():
    # No tensors: a worker that is stopped while it shares one leaves a file.
    batches = iter(DataLoader(range(99), batch_size=None, num_workers=1))
    next(batches)
    with batches._workers_done_event._cond:
        batches._workers[0].terminate()
