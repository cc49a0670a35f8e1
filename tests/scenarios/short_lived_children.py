"""Run with --torchguard-children, and an exit timeout of a few seconds."""

import asyncio
import atexit
import contextlib
import multiprocessing
import os
import shlex
import subprocess
import sys
import threading
import venv
from multiprocessing.shared_memory import SharedMemory

FORK, SPAWN, FORKSERVER = map(multiprocessing.get_context, ("fork", "spawn", "forkserver"))
ABORTS_AT_EXIT = [sys.executable, "-c", "import atexit, os; atexit.register(os.abort)"]
WARNING = "[W CudaIPCTypes.cpp:15] Producer process has been terminated"
KEPT = []


def run(context, target, *args):
    child = context.Process(target=target, args=args)
    child.start()
    child.join()
    return child.exitcode


def after_the_work(action, *args):
    """It works in a fork too, which runs no atexit callback."""
    threading.Thread(target=lambda: (threading.main_thread().join(), action(*args))).start()


def test_abort_at_exit_under_each_start_method():
    children = [each.Process(target=after_the_work, args=(os.abort,)) for each in (FORK, SPAWN, FORKSERVER)]
    for child in children:
        child.start()  # expect fail exit
    for child in children:
        child.join()


def test_abort_in_the_work():
    assert run(FORK, os.abort) < 0


def fail_and_abort():
    after_the_work(os.abort)
    raise ValueError


def test_abort_after_the_work_has_failed():
    assert run(FORK, fail_and_abort) < 0


def test_wrong_status():
    child = FORK.Process(target=after_the_work, args=(os._exit, 3))
    child.start()  # expect fail exit
    child.join()


def test_own_status():
    assert run(FORK, sys.exit, 3) == 3
    assert subprocess.call([sys.executable, "-c", "raise SystemExit(3)"]) == 3


def hang():
    threading.Thread(target=threading.Event().wait).start()  # expect fail exit of test_hang_at_exit


def test_hang_at_exit():
    run(FORK, hang)


def hang_too():
    threading.Thread(target=threading.Event().wait).start()  # expect fail exit of test_hang_that_the_test_gives_up_on


def test_hang_that_the_test_gives_up_on():
    child = FORK.Process(target=hang_too)
    child.start()
    child.join(2)
    child.kill()
    child.join()


def serve_in_a_thread(ready):
    after_the_work(lambda: (ready.set(), threading.Event().wait()))


def test_server_thread_that_the_test_stops():
    child = FORK.Process(target=serve_in_a_thread, args=(ready := FORK.Event(),))
    child.start()
    ready.wait()
    child.terminate()
    child.join()


def raise_at_exit():
    atexit.register(lambda: int("x"))  # expect fail exit of test_error_ignored_at_exit


def test_error_ignored_at_exit():
    run(SPAWN, raise_at_exit)


def test_signature_with_status_0():
    child = FORK.Process(target=after_the_work, args=(os.write, 2, WARNING.encode()))
    child.start()  # expect fail exit
    child.join()


def test_signature_in_a_pipe():
    code = f"import atexit, os; atexit.register(os.write, 2, {WARNING.encode()})"
    subprocess.run([sys.executable, "-c", code], capture_output=True)  # expect fail exit


def test_words_of_a_signature_in_the_work():
    run(FORK, os.write, 2, b"Producer process has been terminated")
    subprocess.run([sys.executable, "-c", "print('driver shutting down')"], capture_output=True)


def keep_a_file():
    KEPT.append(open(__file__))


def test_file_goes_with_the_child():
    run(FORK, keep_a_file)
    subprocess.run([sys.executable, "-W", "error", "-c", f"kept = open({__file__!r})"])


def make_segment(name):
    SharedMemory(name, create=True, size=8).close()  # expect fail shm of test_segment_outlives_the_child


def test_segment_outlives_the_child():
    SharedMemory(create=True, size=8).unlink()  # starts the resource tracker, which cleans up after the run
    run(FORK, make_segment, f"torchguard_test_{os.getpid()}")


def test_segment_that_the_test_unlinks():
    run(FORK, make_segment, name := f"torchguard_test_{os.getpid()}_2")
    with contextlib.closing(SharedMemory(name)) as segment:
        segment.unlink()


def test_script_with_an_empty_environment():
    subprocess.run(ABORTS_AT_EXIT, env={})  # expect fail exit


def test_script_behind_a_shell():
    subprocess.run(f"cd / && {shlex.join(ABORTS_AT_EXIT)} || exit $?", shell=True)  # expect fail exit


def test_script_by_os_system():
    os.system(shlex.join(ABORTS_AT_EXIT))  # expect fail exit


def test_script_by_asyncio():
    async def main():
        child = await asyncio.create_subprocess_exec(*ABORTS_AT_EXIT)  # expect fail exit
        await child.wait()

    asyncio.run(main())


def test_script_of_a_launcher():
    subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.run({ABORTS_AT_EXIT})"])  # expect fail exit


def test_isolated_interpreter():
    subprocess.run([sys.executable, "-I", *ABORTS_AT_EXIT[1:]])  # expect fail exit


def test_import_path_replaced():
    subprocess.run(f"PYTHONPATH=. {shlex.join(ABORTS_AT_EXIT)}", shell=True)  # expect fail exit


def test_interpreter_without_site():
    subprocess.run([sys.executable, "-S", "-c", ""])  # expect note process


def test_interpreter_without_the_plugin(tmp_path):
    venv.create(tmp_path, symlinks=True)
    subprocess.run([tmp_path / "bin/python", "-c", ""], check=True)  # expect note process


def test_hang_behind_a_shell():
    subprocess.run(f"{shlex.join([sys.executable, __file__])}; true", shell=True)


if __name__ == "__main__":
    threading.Thread(target=threading.Event().wait).start()  # expect fail exit of test_hang_behind_a_shell
