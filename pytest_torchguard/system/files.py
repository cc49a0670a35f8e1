"""Writing a file so that a reader, or a full disk, never leaves half of it."""

import contextlib
import os
import shutil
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
