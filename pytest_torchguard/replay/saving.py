"""Inside a replay: saving each file just before the replay changes it, so that `restoring.py` can put it back.

A comparison of folders could not tell the replay's changes from the user's. An audit hook hears only of this process's
own calls. This runs before a script's own modules can hide those of the standard library, so it imports next to none.
"""

from __future__ import annotations

import _thread
import marshal
import os
import stat
import sys
from types import SimpleNamespace

if sys.platform == "win32":
    import msvcrt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

ENTRY_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry")
#: The folder for the copies, and the time at which the run began.
FOLDER_VARIABLE, SINCE_VARIABLE = "_PYTEST_TORCHGUARD_ORIGINALS", "_PYTEST_TORCHGUARD_SINCE"
RECORDS = "records"

#: What a call does to a path: it changes what the path leads to, or makes it too; or it makes or removes the name.
_CHANGES, _WRITES, _MAKES, _REMOVES = range(4)
#: For each audit event, the arguments that are a path and its `dir_fd` (cpython Doc/library/audit_events.rst).
_EVENTS = {
    "os.truncate": (_CHANGES, 0, None),
    "os.chmod": (_CHANGES, 0, 2),
    "os.utime": (_CHANGES, 0, 3),
    "os.mkdir": (_MAKES, 0, 2),
    "os.link": (_MAKES, 1, 3),
    "os.symlink": (_MAKES, 1, 2),
    "os.remove": (_REMOVES, 0, 1),
    "os.rmdir": (_REMOVES, 0, 1),
    "_winapi.CopyFile2": (_WRITES, 1, None),  # `shutil.copy2` on Windows, from Python 3.12 on
}
_HEARD = {*_EVENTS, "open", "os.rename", "sqlite3.connect", "os.system", "subprocess.Popen", "import"}
#: These open their second argument in native code, which raises no event (pytorch torch/serialization.py and
#: torch/jit/_script.py, safetensors py_src/safetensors/torch.py).
_NATIVE_SAVERS = (
    ("torch._C", "PyTorchFileWriter", "__init__"),
    ("torch._C", "ScriptModule", "save"),
    ("torch._C", "ScriptFunction", "save"),
    ("safetensors", "", "serialize_file"),
)
_os: Any = SimpleNamespace(**vars(os), realpath=os.path.realpath)  # tests fake the module's own
_BINARY = getattr(os, "O_BINARY", 0)
_MACOS_LONGEST_PATH = 1024


def save_originals() -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        hear = _Originals(folder, float(os.environ[SINCE_VARIABLE])).hear
        # Even `id()` raises an event, and a function is called for it three times as quickly as a method.
        sys.addaudithook(lambda event, args: hear(event, args) if event in _HEARD else None)


def stamp(path: str) -> tuple[int, int, int, int] | None:
    """Its mode, inode, size and time of change. None if there is nothing by that name."""
    try:
        status = _os.lstat(path)
    except (OSError, ValueError):
        return None
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns


class _Originals:
    def __init__(self, folder: str, since: float) -> None:
        self._folder = folder
        self._since = since * 1e9
        temporary = os.path.realpath(os.environ.get("TMPDIR", folder))
        self._skipped = (folder + os.sep, temporary + os.sep, "/proc/", "/sys/")
        #: The paths that are saved, each with its backup if that is only a hard link.
        self._saved: dict[str, str] = {}
        self._busy: set[int] = set()
        self._unpatched = list(_NATIVE_SAVERS)

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        """If a file can't be saved, the error stops the call that would have changed it."""
        if (thread := _thread.get_ident()) not in self._busy:
            self._busy.add(thread)
            try:
                self._before(event, args)
            finally:
                self._busy.discard(thread)

    def _before(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (_os.O_WRONLY | _os.O_RDWR | _os.O_CREAT | _os.O_TRUNC):
            self._touches(_MAKES if args[2] & _os.O_EXCL else _WRITES if args[2] & _os.O_CREAT else _CHANGES, args[0])
        elif event in _EVENTS:
            action, place, dir_fd = _EVENTS[event]
            self._touches(action, args[place], -1 if dir_fd is None else args[dir_fd])
        elif event == "os.rename" and (old := _name(args[0], args[2])) and (new := _name(args[1], args[3])):
            for path in _tree(old):
                self._save(path)
                self._save(new + path.removeprefix(old), linked=True)
        elif event == "sqlite3.connect":
            self._database(_os.fsdecode(args[0]) if _name(args[0]) else "")
        elif event in ("os.system", "subprocess.Popen"):
            self._command(*((args[0], None) if event == "os.system" else args[1:3]))
        elif event == "import":
            self._patch_native_savers()

    def _touches(self, action: int, given: object, dir_fd: int = -1) -> None:
        path = _name(given, dir_fd)
        path = _os.realpath(path) if path and action in (_CHANGES, _WRITES) else path
        # The others fail, and change nothing.
        if path and (action == _WRITES or (stamp(path) is None) == (action == _MAKES)):
            self._save(path, linked=action == _REMOVES)

    def _database(self, name: str) -> None:
        path, _, options = name.removeprefix("file:").partition("?") if name.startswith("file:") else (name, "", "")
        for suffix in ("", "-wal", "-shm", "-journal") if path and "mode=ro" not in options else ():
            self._touches(_WRITES, path + suffix)

    def _command(self, command: Any, cwd: object) -> None:
        """We can't hear another program's calls. In case it deletes the run's files, those that it names are saved."""
        from pytest_torchguard.replay.commands import named_paths

        here = _name(cwd or ".")
        for path in map(_name, named_paths(command, here)) if here else ():
            for each in _tree(path, self._since) if path.startswith(here + _os.sep) else ():
                self._save(each, only_if_lost=True)

    def _patch_native_savers(self) -> None:
        for saver in list(self._unpatched):
            module, cls, name = saver
            if hasattr(loaded := sys.modules.get(module), cls or name):
                from pytest_torchguard.system.faults import Faults
                from pytest_torchguard.system.patching import Patches

                self._unpatched.remove(saver)
                Patches(Faults()).wrap(getattr(loaded, cls) if cls else loaded, name, self._wrap_saver)

    def _wrap_saver(self, save: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.hear("open", (args[1] if len(args) > 1 else kwargs.get("filename"), "w", _os.O_CREAT))
            return save(*args, **kwargs)

        return wrapper

    def _save(self, path: str, *, linked: bool = False, only_if_lost: bool = False) -> None:
        """A hard link costs nothing, and is enough for a file that is about to lose its name."""
        if path.startswith(self._skipped):
            return
        before, backup = stamp(path), ""
        if path in self._saved:
            if (link := self._saved[path]) and not linked and before == stamp(link):  # it has kept its name after all
                _os.unlink(link)
                _copy(path, link)
            return
        if before and stat.S_ISLNK(before[0]):
            backup = _os.readlink(path)
        elif before and stat.S_ISREG(before[0]):
            backup = f"{self._folder}/{_os.urandom(8).hex()}-{_os.path.basename(path)[:50]}"
            if not (linked := linked and _link(path, backup)):
                _copy(path, backup)
        elif before and not stat.S_ISDIR(before[0]):
            return  # a device, a pipe or a socket
        records = _os.open(f"{self._folder}/{RECORDS}", _os.O_WRONLY | _os.O_APPEND | _BINARY)
        try:
            if sys.platform == "win32":  # to append takes two steps there, and another process may come between them
                msvcrt.locking(records, msvcrt.LK_LOCK, 1)
            _write(records, marshal.dumps((path, before, backup, only_if_lost)))
        finally:
            _os.close(records)
        if not only_if_lost:
            self._saved[path] = backup if linked and before and stat.S_ISREG(before[0]) else ""


def _name(path: object, dir_fd: int = -1) -> str:
    """Absolute, with the links among its folders resolved. Empty if it is no path, such as a descriptor."""
    try:
        text = _os.path.join(_folder_of(dir_fd), _os.fsdecode(path))
        folder, name = _os.path.split(text.rstrip("/" + _os.sep))
        if not name or text.startswith("\\\\.\\"):  # even to look at a named pipe of Windows would connect to it
            return ""
        return str(_os.realpath(text) if name in (".", "..") else _os.path.join(_os.realpath(folder), name))
    except (TypeError, ValueError, OSError):
        return ""


def _folder_of(dir_fd: int) -> str:
    if dir_fd < 0:
        return ""
    import fcntl  # Windows has neither it nor a `dir_fd`

    if hasattr(fcntl, "F_GETPATH"):  # on macOS, the names in /dev/fd are no links
        return str(_os.fsdecode(fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(_MACOS_LONGEST_PATH)).partition(b"\0")[0]))
    return f"/dev/fd/{dir_fd}"


def _tree(path: str, since: float = 0) -> Iterator[str]:
    """The path and all below it, as far as it has changed since then."""
    if (found := stamp(path)) and found[3] >= since:
        yield path
        for name in _os.listdir(path) if stat.S_ISDIR(found[0]) else ():
            yield from _tree(path + _os.sep + name, since)


def _link(path: str, backup: str) -> bool:
    try:
        _os.link(path, backup)
    except OSError:  # it is on another file system
        return False
    return True


def _free_bytes(folder: str) -> int:
    """As `shutil.disk_usage` finds them (cpython Lib/shutil.py)."""
    if sys.platform == "win32":
        return int(sys.modules["nt"]._getdiskusage(folder)[1])
    disk = _os.statvfs(folder)
    return int(disk.f_bavail * disk.f_frsize)


def _copy(path: str, backup: str) -> None:
    if _os.stat(path).st_size > _free_bytes(_os.path.dirname(backup)) / 2:
        raise OSError(f"the temporary folder has too little room for a copy of {path}")
    source = _os.open(path, _os.O_RDONLY | _BINARY)
    try:
        copy = _os.open(backup, _os.O_WRONLY | _os.O_CREAT | _os.O_EXCL | _BINARY, 0o600)
        try:
            while data := _os.read(source, 1 << 20):
                _write(copy, data)
        finally:
            _os.close(copy)
    finally:
        _os.close(source)


def _write(fd: int, data: bytes) -> None:
    while data := data[_os.write(fd, data) :]:
        pass
