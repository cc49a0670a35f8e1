"""Starting the watcher, as the parent of this pytest process or of an xdist worker."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pytest_torchguard.system import linux
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.watcher.linux import become_parent, fork, stop_being_parent, thread_count
from pytest_torchguard.watcher.signals import GroupSignalDetector, InheritedSignals

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
#: On Windows, `os.execv` starts another process and loses its exit status (cpython#101191).
CAN_EXEC = sys.platform != "win32"


def _python(statement: str) -> list[str]:
    """A command for an interpreter that can import what this one can, and runs no `.pth` file."""
    # The paths are arguments and not code, because xdist turns each backslash into a slash on Windows
    # (execnet gateway_io.py). The standard library comes first, because the project's files might shadow it.
    paths = [str(path) for path in (_PACKAGE_PARENT, *sys.path)]
    given = f"sys.argv[1:{len(paths) + 1}]"
    code = f"import sys; sys.path[:] = [*filter(None, sys.path), *{given}]; del {given}; {statement}"
    flags = {"-S": True, "-E": sys.flags.ignore_environment, "-B": sys.dont_write_bytecode}
    return [sys.executable, *(flag for flag, wanted in flags.items() if wanted), "-c", code, *paths]


def _calling(module: str, function: str) -> list[str]:
    """The function gets this system's supervisor, and then the command's further arguments."""
    system = "linux" if linux.available() else "portable"
    supervisor = f"{system.title()}Supervisor"
    return _python(
        f"from {__package__}.{system}_supervisor import {supervisor}; from {__package__}.{module} import {function}; "
        f"{function}({supervisor}(), *sys.argv[1:])"
    )


def worker_command(mailbox: Mailbox) -> list[str]:
    """What to put before an xdist worker's interpreter, to have it watched."""
    return [*_calling("supervisor", "watch_worker"), mailbox.path]


def become_watcher_of(arguments: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Turn this process into a watcher, which starts a new interpreter with these arguments."""
    mailbox = Mailbox.create()
    try:
        if CAN_EXEC:
            command = [*_calling("main", "watch_command"), mailbox.path, sys.executable, *arguments]
            os.execve(sys.executable, command, environ)

        from pytest_torchguard.watcher.main import watch_command  # late, so that the tests' process never loads them
        from pytest_torchguard.watcher.portable_supervisor import PortableSupervisor

        watch_command(PortableSupervisor(), mailbox.path, sys.executable, *arguments)
    finally:
        mailbox.remove()


def watch_this_run() -> Mailbox:
    """Turn this process into the watcher. The call returns only in a fork, where the run goes on."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    # Start pytest anew if a fork is unsafe: a forked child has no other threads, and can't use a started CUDA.
    if not linux.available() or "torch" in sys.modules or thread_count() > 1:
        become_watcher_of(sys.orig_argv[1:], os.environ)
    mailbox, inherited = Mailbox.create(), become_parent()
    try:
        pid = fork(inherited)
    except OSError:
        stop_being_parent(inherited)
        mailbox.remove()
        raise
    if pid:
        _become_watcher(pid, mailbox, inherited)
    return mailbox


def _become_watcher(pid: int, mailbox: Mailbox, inherited: InheritedSignals) -> NoReturn:
    # Exec a small interpreter: while we share pytest's memory, the child must copy each page that it writes to.
    # Start the detector first: it misses any signal that arrives before it exists.
    statement = (
        f"from {__package__}.signals import GroupSignalDetector, InheritedSignals; detector = GroupSignalDetector(); "
        f"from {__package__}.linux_supervisor import LinuxSupervisor; from {__package__}.main import watch; "
        f"inherited = InheritedSignals({inherited.blocked}, {inherited.ignores_sigchld}); "
        f"watch(LinuxSupervisor(inherited), {pid}, {mailbox.path!a}, detector)"
    )
    with contextlib.suppress(OSError):
        os.execv(sys.executable, _python(statement))

    from pytest_torchguard.watcher.linux_supervisor import LinuxSupervisor
    from pytest_torchguard.watcher.main import watch

    watch(LinuxSupervisor(inherited), pid, mailbox.path, GroupSignalDetector())
