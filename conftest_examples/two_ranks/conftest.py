import multiprocessing

import pytest
from ranks import WORLD_SIZE, serve


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """A function that runs a task in every rank, and returns their results."""
    context, store = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("ranks") / "store"
    connections, processes = [], []
    for rank in range(WORLD_SIZE):
        ours, theirs = context.Pipe()
        with theirs:
            processes.append(context.Process(target=serve, args=(rank, store, theirs)))
            processes[-1].start()
        connections.append(ours)

    def run(task):
        for connection in connections:
            connection.send(task)
        return [connection.recv() for connection in connections]

    yield run
    for connection in connections:
        with connection:
            connection.send(None)
    for process in processes:
        process.join()
