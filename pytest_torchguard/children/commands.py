"""Whether a command will start a Python, and the variables that get that Python guarded.

Other commands are left alone, so that a program such as `env` prints what it would without the guard.
"""

import contextlib
import ctypes
import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pytest_torchguard.system.unmocked import unmocked

ENTRY_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry")
_CONFIG_VARIABLE = "_PYTEST_TORCHGUARD_CONFIG"
_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?", re.IGNORECASE)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
#: Programs that run the command in their arguments.
_RUNNERS = (
    *("env", "timeout", "nice", "nohup", "setsid", "stdbuf", "taskset", "numactl", "xvfb-run"),
    *("mpirun", "mpiexec", "srun", "uv", "poetry", "pixi", "conda", "exec"),
)
_MOST_WORDS = 50


class Command(NamedTuple):
    #: Whether it may start a Python, and whether it is sure to.
    may_be_python: bool = False
    is_python: bool = False
    #: Why that Python can't be guarded.
    obstacle: str = ""


def read_command(words: Sequence[str], search_path: str, cwd: str) -> Command:
    program = os.path.basename(words[0])
    if _PYTHON.fullmatch(program):
        return _read_python(words[1:])
    if program in _SHELLS:
        script = next((text for flag, text in itertools.pairwise(words) if re.fullmatch(r"-[a-z]*c", flag)), None)
        return Command(may_be_python=True) if script is None else read_shell_line(script, search_path, cwd)
    if program in _RUNNERS:
        return _read_any_of(words[1:], search_path, cwd)
    if interpreter := _shebang(words[0], search_path, cwd):
        return read_command([*interpreter, os.devnull], "", cwd)
    return Command()


def read_shell_line(line: str, search_path: str, cwd: str) -> Command:
    with contextlib.suppress(ValueError):  # unbalanced quotes
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        return _read_any_of(list(words), search_path, cwd)
    return Command()


def _read_any_of(words: Sequence[str], search_path: str, cwd: str) -> Command:
    """Any of these words may begin a command."""
    commands = [read_command(words[start:], search_path, cwd) for start in range(min(len(words), _MOST_WORDS))]
    return Command(
        may_be_python=any(command.may_be_python for command in commands),
        is_python=any(command.is_python for command in commands),
        obstacle=next((command.obstacle for command in commands if command.obstacle), ""),
    )


def _read_python(arguments: Sequence[str]) -> Command:
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-V", "-VV", "--version", "-h", "--help"):
            return Command()
        # Flags can be joined, as in `-IBm`. Those that take a value come last.
        flags = re.fullmatch(r"-([bBdEiIOPqRsStuvx]*)(?:([cmWX])(.*))?", argument, re.DOTALL)
        if flags is None:
            break
        if isolating := re.search("[EIS]", flags[1]):
            return Command(True, True, f"it ran with -{isolating[0]}, which keeps the plugin out")
        if flags[2] in ("c", "m"):
            break
        if flags[2] and not flags[3]:
            next(remaining, None)
    return Command(True, True)


def _shebang(program: str, search_path: str, cwd: str) -> list[str]:
    folders = [""] if os.sep in program else search_path.split(os.pathsep)
    for folder in folders:
        path = os.path.join(cwd, folder, program)
        with contextlib.suppress(OSError, ValueError):
            if unmocked.stat(path).st_mode & 0o170100 != 0o100100:  # not an executable file
                continue
            fd = unmocked.open(path, os.O_RDONLY)
            try:
                start = os.fsdecode(unmocked.read(fd, 256))
            finally:
                unmocked.close(fd)
            return start[2:].partition("\n")[0].split() if start.startswith("#!") else []
    return []


def environment_of(env: Mapping[Any, Any] | None) -> dict[str, str]:
    """What a child gets if `Popen` is given this `env`."""
    if env is not None:
        return {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    # Not `os.environ`, which lacks what native code has set.
    array: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    entries: list[bytes] = list(itertools.takewhile(bool, array or ()))  # it ends with a null pointer
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name}


def entry_variables(environment: Mapping[str, str], config: str) -> dict[str, str]:
    """`entry/sitecustomize.py` takes these out again."""
    entries = filter(None, [ENTRY_FOLDER, environment.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(entries), _CONFIG_VARIABLE: config}
