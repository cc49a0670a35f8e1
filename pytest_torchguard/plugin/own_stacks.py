"""Giving the watcher this process's stacks at a stall, a timeout or SIGTERM. Without pystack it has no others."""

import _thread
import faulthandler
import os
import signal
import sys
import traceback
from types import FrameType

import pytest

from pytest_torchguard.plugin.internals import before_timeout_fires
from pytest_torchguard.plugin.progress import ProgressLog
from pytest_torchguard.policy.settings import Settings
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import RawFrame
from pytest_torchguard.system.unmocked import unmocked, wait_until
from pytest_torchguard.system.waking import has_default_action

_SECONDS_FOR_THE_WATCHER = 15


class OwnStacks:
    def __init__(
        self, config: pytest.Config, mailbox: Mailbox, log: ProgressLog, settings: Settings, faults: Faults
    ) -> None:
        self._mailbox = mailbox
        self._stall = settings.stall
        self._main_thread = unmocked.get_ident()
        self._log = log
        mailbox.post("root", str(settings.root))
        _dump_at_sigterm(mailbox)
        patches = Patches(faults)
        config.add_cleanup(patches.undo)
        before_timeout_fires(patches, self._timeout_fires)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if self._stall and session.items:  # xdist's controller has no items: each worker shows its own stalls
            self._mailbox.try_to_post("stall", self._stall)
            stop = _thread.allocate_lock()
            stop.acquire()
            session.config.add_cleanup(stop.release)
            _thread.start_new_thread(self._post_at_stalls, (stop,))  # `threading.enumerate()` does not list it

    def _post_at_stalls(self, stop: _thread.LockType) -> None:
        wait, posted = self._stall, None
        while not stop.acquire(timeout=min(wait, _thread.TIMEOUT_MAX)):
            running, wait = self._log.running_test(), self._stall
            if running is None or running is posted:
                continue
            if (left := running[1] + self._stall - unmocked.monotonic()) > 0:
                wait = left
            else:
                posted = running
                self._post_stacks(running[0].nodeid)

    def _timeout_fires(self) -> None:
        """Hold pytest-timeout back until the watcher has read the stacks: it ends what they would show."""
        if running := self._log.running_test():
            self._post_stacks(running[0].nodeid)
            self._mailbox.try_to_post("timeout", True)
            wait_until(lambda: not self._mailbox.has("timeout"), _SECONDS_FOR_THE_WATCHER)

    def _post_stacks(self, test: str) -> None:
        frames = sys._current_frames()
        main_first = sorted(frames, key=lambda ident: ident != self._main_thread)
        stacks = [_stack(frames[ident]) for ident in main_first]
        frames.clear()  # it holds this call's own frame, and that cycle would keep the test's locals alive
        self._mailbox.try_to_post("own stacks", (test, stacks))


def _stack(innermost: FrameType) -> tuple[RawFrame, ...]:
    frames = traceback.walk_stack(innermost)
    return tuple((frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames)


def _dump_at_sigterm(mailbox: Mailbox) -> None:
    """SIGTERM to the whole process group ends this process before the watcher could read anything."""
    if os.name == "posix" and has_default_action(signal.SIGTERM):
        # With `chain`, the signal then ends the process as usual. A handler that a test sets replaces this one.
        faulthandler.register(signal.SIGTERM, mailbox.log("stacks at sigterm").open(), chain=True)
        os.register_at_fork(after_in_child=_do_not_dump)


def _do_not_dump() -> None:
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else this would remove the test's own handler
        faulthandler.unregister(signal.SIGTERM)
