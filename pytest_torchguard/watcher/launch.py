"""Starting the watcher, as the parent of this pytest process or of an xdist worker."""

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.watcher.linux import (
    GroupSignalDetector,
    InheritedSignals,
    become_parent,
    fork,
    stop_being_parent,
    thread_count,
)

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def _python(statement: str) -> list[str]:
    """A command for an interpreter that can import what this one can, and runs no `.pth` file."""
    # The standard library comes first, because the project's files might shadow it.
    paths = [str(path) for path in (_PACKAGE_PARENT, *sys.path)]
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), *{paths!a}]; {statement}"
    flags = {"-S": True, "-E": sys.flags.ignore_environment, "-B": sys.dont_write_bytecode}
    return [sys.executable, *(flag for flag, wanted in flags.items() if wanted), "-c", code]


def _calling(module: str, function: str) -> list[str]:
    return _python(f"from {__package__}.{module} import {function}; {function}(*sys.argv[1:])")


def worker_command(mailbox: Mailbox) -> list[str]:
    """What to put before an xdist worker's interpreter, to have it watched."""
    return [*_calling("supervisor", "watch_worker"), mailbox.path]


def become_watcher_of(arguments: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process by a watcher, which starts a new interpreter with these arguments."""
    os.execve(sys.executable, [*_calling("main", "watch_command"), sys.executable, *arguments], environ)


def watch_this_run() -> Mailbox:
    """Turn this process into the watcher. The call returns only in a new child, where the run goes on."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    # Start pytest anew if a fork is unsafe: a forked child has no other threads, and can't use a started CUDA.
    if "torch" in sys.modules or thread_count() > 1:
        become_watcher_of(sys.orig_argv[1:], os.environ)
    mailbox, inherited = Mailbox.create(), become_parent()
    try:
        pid = fork(inherited)
    except OSError:
        stop_being_parent(inherited)
        shutil.rmtree(mailbox.path)
        raise
    if pid:
        _become_watcher(pid, mailbox, inherited)
    return mailbox


def _become_watcher(pid: int, mailbox: Mailbox, inherited: InheritedSignals) -> NoReturn:
    # Exec a small interpreter: while we share pytest's memory, the child must copy each page that it writes to.
    # Start the detector first: it misses any signal that arrives before it exists.
    statement = (
        f"from {__package__}.linux import GroupSignalDetector, InheritedSignals; detector = GroupSignalDetector(); "
        f"inherited = InheritedSignals({inherited.blocked}, {inherited.ignores_sigchld}); "
        f"from {__package__}.main import watch; watch({pid}, {mailbox.path!a}, inherited, detector)"
    )
    with contextlib.suppress(OSError):
        os.execv(sys.executable, _python(statement))

    from pytest_torchguard.watcher.main import watch  # late, so that the tests' process never loads it

    watch(pid, mailbox.path, inherited, GroupSignalDetector())
