"""Running pytest with one checker or none."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BARE = ("-pbare",)
OURS = ("-ptorchguard", "--torchguard")
CHECKERS = {
    "torchguard": OURS,
    "pytest-threadleak": ("-pthreadleak", "--threadleak"),
    "pytest-openfiles": ("-ppytest_openfiles.plugin", "--open-files"),
    "Dask": ("-pdistributed.pytest_resourceleaks", "--leaks=fds,processes,threads", "--leaks-fail"),
}


@contextlib.contextmanager
def project(source):
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "pytest.ini").write_text("[pytest]\n")
        (Path(name) / "test_it.py").write_text(source)
        yield Path(name)


def run(folder, *args, statuses=(0,), program=("-m", "pytest", "-q"), prints=""):
    """Return the wall time of a whole pytest process, with no plugin but those in `args`."""
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parent)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *program, *args],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = process.wait()
        seconds = time.perf_counter() - start
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # what the tests leaked
        output.seek(0)
        text = output.read()
        if (statuses and status not in statuses) or prints not in text:
            raise RuntimeError(f"{' '.join([*program, *args])} ended with {status}:\n{text[-3000:]}")
    return seconds
