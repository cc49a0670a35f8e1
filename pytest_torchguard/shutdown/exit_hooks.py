"""What a watched process records for its watcher while it exits: stderr, ignored errors and stacks."""

import faulthandler
import os
import signal
import sys
import threading
from typing import Any

from pytest_torchguard.shutdown.mailbox import ExitManifest, Mailbox
from pytest_torchguard.system.unmocked import unmocked


def dump_signal() -> int:
    """The signal that asks for all stacks. Programs rarely use the last real-time signals."""
    return signal.SIGRTMAX - 1


def install_exit_hooks(mailbox: Mailbox, manifest: ExitManifest) -> None:
    mailbox.post("manifest", manifest)
    pid = unmocked.getpid()

    def exit_begins() -> None:
        if unmocked.getpid() != pid:
            return
        try:
            faulthandler.register(dump_signal(), mailbox.open_to_append("stacks"))
            record_ignored_errors(mailbox.open_to_append("errors"))
            # The watcher starts timing the exit when this file appears, and copies it to the real stderr.
            os.dup2(mailbox.open_to_append("stderr"), 2)
        except OSError:
            pass  # out of descriptors: the exit status is still judged

    # Unlike atexit, this runs before Python joins non-daemon threads. Don't start sooner: an xdist worker
    # that has finished its tests waits for the others, and that is no hang.
    register = getattr(threading, "_register_atexit", None)
    register(exit_begins) if register else exit_begins()


def record_ignored_errors(fd: int) -> None:
    # These run while the interpreter empties its modules, so they use no global and no builtin.
    write, identity, text, anything = unmocked.write, id, str, BaseException
    unraisable_hook, except_hook = sys.unraisablehook, sys.excepthook

    def record(at_exit_callback: bool, error: Any, traceback: Any, callback: object) -> None:
        try:
            frames: tuple[Any, ...] = ()
            while traceback is not None:
                frame, code = traceback.tb_frame, traceback.tb_frame.f_code
                instance = identity(frame.f_locals.get("self"))
                frames += ((code.co_filename, traceback.tb_lineno, code.co_name, instance),)
                traceback = traceback.tb_next
            entry = at_exit_callback, error.__class__.__name__, text(error), identity(callback), frames
            write(fd, f"{entry!a}\n".encode())
        except anything:
            pass

    def on_unraisable(args: Any) -> None:
        record("atexit" in (args.err_msg or ""), args.exc_value, args.exc_traceback, args.object)
        unraisable_hook(args)

    def on_exception(kind: Any, error: Any, traceback: Any) -> None:
        if traceback is not None and traceback.tb_frame.f_code.co_name == "_exitfunc":  # weakref.finalize
            record(False, error, traceback.tb_next, None)
        except_hook(kind, error, traceback)

    sys.unraisablehook, sys.excepthook = on_unraisable, on_exception
