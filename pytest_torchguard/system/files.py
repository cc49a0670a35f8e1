"""Leaving neither half a file nor anything else behind, however a process ends."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# These may lead to a regular file, which must be neither replaced nor written at an offset of our own.
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def is_stream(path: Path) -> bool:
    """Such as a named pipe: what has been written to it can't be replaced."""
    return str(path) in _STANDARD_STREAMS or (path.exists() and not path.is_file())


def write_atomically(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    if is_stream(path):
        fd = _STANDARD_STREAMS.get(str(path))
        with open(os.dup(fd) if fd else path, "wb") as stream:
            stream.write(data)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Against other processes that ask for the same. Windows can't lock a folder."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def run_if_killed(*command: str) -> Iterator[None]:
    """A shell waits for the end of a pipe. It is no child of ours, and gets no signal that is meant for our group."""
    script, nowhere = 'exec 3<&0; (read line <&3 || "$@") &', subprocess.DEVNULL
    read_end, write_end = os.pipe()
    with open(write_end, "wb", buffering=0) as pipe:
        with open(read_end, "rb") as stdin, contextlib.suppress(OSError):  # an image may have no shell
            shell = ["/bin/sh", "-c", script, "sh", *command]
            subprocess.run(shell, stdin=stdin, stdout=nowhere, stderr=nowhere, start_new_session=True)
        yield
        with contextlib.suppress(OSError):
            pipe.write(b"not killed\n")
