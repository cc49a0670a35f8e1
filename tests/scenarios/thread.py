import _thread
import concurrent.futures
import importlib
import threading

KEPT = []


def test_daemon_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # expect fail thread


def test_thread_joined():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()


def test_thread_that_ends_soon():
    threading.Timer(0.1, int).start()


def test_thread_told_to_stop_but_not_joined():
    stop = threading.Event()
    threading.Thread(target=stop.wait).start()
    stop.set()


def test_executor_kept():
    KEPT.append(concurrent.futures.ThreadPoolExecutor(1))
    KEPT[-1].submit(int).result()  # expect fail thread


def test_executor_dropped():
    concurrent.futures.ThreadPoolExecutor(1).submit(int).result()


def test_what_a_leaked_thread_makes_is_not_this_tests():
    KEPT.append(KEPT[0].submit(open, __file__).result())


def test_closed_soon_after_by_a_leaked_executor():
    def close_later(file):
        started.set()
        threading.Event().wait(0.3)
        file.close()

    started = threading.Event()
    KEPT[0].submit(close_later, open(__file__))
    started.wait()


def test_what_an_import_makes(tmp_path, monkeypatch):
    (tmp_path / "chatty.py").write_text(
        "import io, threading\n"
        "FILES = open(__file__), io.FileIO(__file__)\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("chatty")


def test_bare_thread():
    _thread.start_new_thread(threading.Event().wait, ())  # expect fail thread


def test_bare_thread_that_ends():
    _thread.start_new_thread(threading.Event().wait, (), {"timeout": 0.1})
