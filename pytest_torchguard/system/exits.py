"""The ways in which an interpreter's exit goes wrong, each with its explanation and its fix, and its status."""

import signal
import sys
from typing import NamedTuple

from pytest_torchguard.model import Severity

#: The statuses with which Windows ends a process, named as in ntstatus.h.
_WINDOWS_CRASHES = {
    0x4000_0015: "STATUS_FATAL_APP_EXIT",
    0x8000_0003: "STATUS_BREAKPOINT",
    0xC000_0005: "STATUS_ACCESS_VIOLATION",
    0xC000_0006: "STATUS_IN_PAGE_ERROR",
    0xC000_0008: "STATUS_INVALID_HANDLE",
    0xC000_0017: "STATUS_NO_MEMORY",
    0xC000_001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC000_0094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC000_00FD: "STATUS_STACK_OVERFLOW",
    0xC000_013A: "STATUS_CONTROL_C_EXIT",
    0xC000_0374: "STATUS_HEAP_CORRUPTION",
    0xC000_0409: "abort() or STATUS_STACK_BUFFER_OVERRUN",  # the C runtime reports both so
    0xC000_0417: "STATUS_INVALID_CRUNTIME_PARAMETER",
    0xE06D_7363: "an uncaught C++ exception",
}


class Signature(NamedTuple):
    name: str
    meaning: str
    #: With a place for when the work ends.
    fix: str
    #: The words on stderr that identify it, whatever the exit status.
    words: str = ""
    severity: Severity = "fail"


DRIVER = Signature(
    "driver_shutting_down",
    "Something called CUDA after the driver had begun to unload: a thread that was still running, such as "
    "autograd's, or the destructor of a native extension.",
    "Join background threads and release CUDA objects before {the_end}. On torch 2.0 a CPU-only "
    "backward() is enough to cause it; torch 2.1 fixed that cause.",
    "driver shutting down",
)
PRODUCER = Signature(
    "ipc_producer_terminated",
    "A CUDA tensor was shared with another process, which never received it or never released it.",
    "Have the consumer receive and drop each tensor, and join it, before the producer ends.",
    "Producer process has been terminated",
)
DAEMON_THREAD = Signature(
    "thread_in_native_code",
    "A daemon thread was inside native code, such as a torch op, when Python shut down, or a native "
    "thread was never joined.",
    "Stop and join the thread before {the_end}, and call destroy_process_group() for a process group.",
    "terminate called without an active exception",
)
CRASH = Signature(
    "crash",
    "Native code crashed after the program's own work was done, in an exit handler, a destructor or a thread.",
    "Release the native object, or stop its thread, before {the_end}.",
)
STATUS = Signature(
    "wrong_status",
    "Something ended the process with its own status, with os._exit() or C's exit()."
    + (" On Windows, abort() and raise() can end it with status 3 too." if sys.platform == "win32" else ""),
    "Remove the exit handler that does it, with atexit.unregister(), before {the_end}.",
)
HANG = Signature(
    "hang",
    "At exit Python joins every non-daemon thread and child process, then runs atexit callbacks. "
    "One of them never returned.",
    "Stop and join the thread or process, or call atexit.unregister(), before {the_end}.",
)
IGNORED = Signature(
    "ignored_error",
    "Python prints such an error and exits as if all were well, so the clean-up did not happen.",
    "Clean up before {the_end}, and call atexit.unregister() for a callback that is no longer needed.",
)
SLOW = Signature(
    "slow",
    "A thread, a child process or an atexit callback held up the exit.",
    "Stop and join threads and processes before {the_end}.",
    severity="warn",
)
SIGNATURES = DRIVER, PRODUCER, DAEMON_THREAD, CRASH, STATUS, HANG, IGNORED, SLOW
#: One race at exit can show as any of these.
FATAL = DRIVER, DAEMON_THREAD, CRASH, HANG


def is_crash(status: int) -> bool:
    """Whether it is a signal, which is negative, or one of Windows' exception codes. `exit(-1)` is neither."""
    return status < 0 or 0x8000_0000 <= status < 0xF000_0000 or status in _WINDOWS_CRASHES


def ending(status: int) -> str:
    """How a process ended, in words."""
    if not is_crash(status):
        return f"ended with status {status}"
    if status > 0:
        return f"died of {_WINDOWS_CRASHES.get(status, 'an exception')} (0x{status:08X})"
    names = {int(number): number.name for number in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"
