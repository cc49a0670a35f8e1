import concurrent.futures
import gc
import multiprocessing
import os
import subprocess
import threading

FORK = multiprocessing.get_context("fork")
SLEEP = ["sleep", "60"]
KEPT = []


def test_child_left_running():
    subprocess.Popen(SLEEP)  # expect fail process


def test_child_with_its_pipes():
    KEPT.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE))  # expect fail process


def test_child_waited_for():
    subprocess.run(["true"], capture_output=True, check=True)


def test_child_reaped_soon_after():
    threading.Thread(target=subprocess.Popen(["sleep", "0.1"]).wait).start()


def test_zombie():
    pid = os.fork()  # expect fail process
    if pid == 0:
        os._exit(0)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def test_orphan():
    os.system("sleep 60 &")  # expect fail process


def test_orphan_that_ends_soon():
    os.system("sleep 0.1 &")


def test_pool_kept():
    KEPT.append(FORK.Pool(2))  # expect fail process


def test_pool_closed():
    with FORK.Pool(2) as pool:
        assert pool.map(abs, [-1]) == [1]
    KEPT.append(pool)


def test_process_joined_and_kept():
    KEPT.append(FORK.Process(target=int))
    KEPT[-1].start()
    KEPT[-1].join()


def test_pool_in_a_cycle():
    cycle = [FORK.Pool(1)]  # expect warn process
    cycle.append(cycle)
    gc.collect()


def test_manager_with_a_proxy():
    manager = FORK.Manager()  # expect fail process
    KEPT.append(manager.list([1]))
    assert KEPT[-1][0] == 1


def test_manager_shut_down():
    with FORK.Manager() as manager:
        KEPT.append(manager.list([1]))
        assert KEPT[-1][0] == 1


def test_executor_kept():
    KEPT.append(concurrent.futures.ProcessPoolExecutor(1, FORK))
    assert KEPT[-1].submit(abs, -1).result() == 1  # expect fail process


def test_executor_shut_down():
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as executor:
        assert executor.submit(abs, -1).result() == 1


def test_first_spawn_and_forkserver():
    for method in "spawn", "forkserver":
        child = multiprocessing.get_context(method).Process(target=os.getpid)
        child.start()
        child.join()


def test_child_of_the_fork_server():
    context = multiprocessing.get_context("forkserver")
    context.Process(target=subprocess.call, args=(SLEEP,), daemon=True).start()  # expect fail process
