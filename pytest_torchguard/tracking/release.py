"""What the kinds need in order to release their resources, under --torchguard-cleanup."""

import threading
from collections.abc import Callable

#: How long a call that releases something may take.
TIME_LIMIT = 10.0


class NotReleased(Exception):
    """Its message tells the user why a leak was left as it is."""


def within_time_limit(call: Callable[[], object], seconds: float = TIME_LIMIT) -> None:
    """For a call that may wait for ever, as on a rank that has died. It runs in a thread, which is then given up."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            call()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="torchguard-cleanup", daemon=True)
    thread.start()
    thread.join(seconds)
    if thread.is_alive():
        raise NotReleased(f"the attempt had not finished after {seconds:g} s")
    if errors:
        raise errors.pop()
