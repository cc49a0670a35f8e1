"""A thread that an import has started works for whoever asks, and for itself."""

import concurrent.futures
import multiprocessing
import queue
import subprocess
import threading

FORK = multiprocessing.get_context("fork")
KEPT, JOBS = [], queue.Queue()
EXECUTOR = concurrent.futures.ThreadPoolExecutor(1)
OLDER = concurrent.futures.ProcessPoolExecutor(1, FORK)


def serve():
    own = []
    while True:
        JOBS.get()(own)
        JOBS.task_done()


threading.Thread(target=serve, daemon=True).start()


def ask(job):
    JOBS.put(job)
    JOBS.join()


def keep_a_pool(own):
    KEPT.append(FORK.Pool(1))  # expect fail process of test_pool


def test_pool():
    ask(keep_a_pool)


def close_a_pool(own):
    with FORK.Pool(1) as pool:
        KEPT.append(pool)


def test_pool_that_is_closed():
    ask(close_a_pool)


def keep_a_pool_for_itself(own):
    own.append(FORK.Pool(1))  # expect note process of test_threads_own_pool


def test_threads_own_pool():
    ask(keep_a_pool_for_itself)


def do_its_own_work(own):
    KEPT.extend([open(__file__), subprocess.Popen(["sleep", "60"])])


def test_threads_own_file_and_command():
    ask(do_its_own_work)


def use_the_older_executor(own):
    OLDER.submit(int).result()


def test_older_objects_workers():
    ask(use_the_older_executor)


def test_file_that_its_own_code_opens():
    ask(lambda own: KEPT.append(open(__file__)))  # expect fail fd


def test_starts_the_executors_thread():
    EXECUTOR.submit(int).result()


def test_task_of_an_imports_executor():
    EXECUTOR.submit(lambda: KEPT.append(FORK.Pool(1))).result()  # expect fail process
