"""Letting the trackers read pytest's capture of stderr while a test runs, without taking anything from it."""

import pytest

from pytest_torchguard.plugin.internals import stderr_capture
from pytest_torchguard.system.faults import IgnoreOSError
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext


def share_stderr(config: pytest.Config, context: TrackerContext) -> None:
    if (capture := stderr_capture(config)) is None:
        return
    fd, read_to = capture.tmpfile.fileno(), 0

    def read() -> str:
        nonlocal read_to
        with IgnoreOSError():  # a test may have closed every descriptor
            start, read_to = read_to, (size := unmocked.fstat(fd).st_size)
            return unmocked.pread(fd, size - start, start).decode(errors="replace") if size > start else ""
        return ""

    def wrap_snap(snap: Call) -> Call:
        def wrapper() -> object:
            nonlocal read_to
            for listener in context.before_stderr_is_cleared:
                listener()
            text, read_to = snap(), 0
            return text

        return wrapper

    context.read_stderr = read
    context.patches.wrap(capture, "snap", wrap_snap)
