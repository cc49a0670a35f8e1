"""Waiting for something that gives no event."""

from collections.abc import Callable

from pytest_torchguard.system.unmocked import unmocked


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    """Returns whether it was done in time."""
    deadline, pause = unmocked.monotonic() + seconds, 0.0002
    while not done():
        if unmocked.monotonic() >= deadline:
            return False
        unmocked.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True
