"""Correct use of libraries that the plugin has no rows for, and the leaking twins."""

import asyncio
import http.server
import logging.handlers
import queue
import signal
import threading
import urllib.request
import zipfile

import joblib
import lmdb
import numpy
import pyarrow.csv
import pyarrow.parquet
import pytest

KEPT = []
# pyarrow opens its pipes only if Ctrl-C has a handler, which a run in the background lacks.
signal.signal(signal.SIGINT, signal.default_int_handler)


def test_first_pyarrow_use(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    assert pyarrow.csv.read_csv(tmp_path / "a.csv").num_rows == 1  # expect note fd without origin


def test_parquet_round_trip(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), tmp_path / "a.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").num_rows == 1


def test_arrow_file_kept():
    KEPT.append(pyarrow.memory_map(__file__))  # expect fail fd without origin


def test_store_closed(tmp_path):
    with lmdb.open(str(tmp_path)) as store:
        KEPT.append(store)


@pytest.fixture(scope="module")
def open_store(tmp_path_factory):
    folder, stores = tmp_path_factory.mktemp("stores"), []
    yield lambda name: stores.append(lmdb.open(str(folder / name)))
    for store in stores:
        store.close()


def test_store_opened_for_a_fixture(open_store):
    open_store("train")


def test_store_kept_beside_the_fixtures(open_store, tmp_path):
    open_store("valid")
    KEPT.append(lmdb.open(str(tmp_path)))  # expect fail fd without origin


def test_memmap_dropped():
    assert numpy.memmap(__file__, mode="r")[0] == ord('"')


def test_view_of_a_memmap_kept():
    KEPT.append(numpy.asarray(numpy.memmap(__file__, mode="r"))[:1])  # expect fail fd


def test_archive_closed(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        KEPT.append(archive)


def test_archive_kept(tmp_path):
    KEPT.append(zipfile.ZipFile(tmp_path / "a.zip", "w"))  # expect fail fd


def test_log_listener_stopped():
    listener = logging.handlers.QueueListener(queue.Queue())
    listener.start()
    listener.stop()


def test_log_listener_kept():
    logging.handlers.QueueListener(queue.Queue()).start()  # expect fail thread


def test_event_loop_with_threads():
    assert asyncio.run(asyncio.to_thread(abs, -1)) == 1


def test_event_loop_kept():
    KEPT.append(asyncio.new_event_loop())  # expect fail fd


@pytest.fixture(scope="module")
def url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
        thread.join()


FETCH = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def test_response_read(url):
    with FETCH(url) as response:
        assert response.read()


def test_response_kept(url):
    KEPT.append(FETCH(url))  # expect fail fd


def test_joblib_keeps_its_pool():
    assert joblib.Parallel(n_jobs=2)([joblib.delayed(abs)(-1)]) == [1]  # expect note process


def test_joblib_reuses_its_pool():
    assert joblib.Parallel(n_jobs=2)([joblib.delayed(abs)(-1)]) == [1]
