"""What the kinds need in order to release their resources, under --torchguard-cleanup."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from pytest_torchguard.tracking.handles import Readers, attributes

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


def objects_with(handle: Hashable) -> Iterator[Any]:
    """The objects behind a resource, wherever they are. See `handles.py`."""
    readers = Readers()
    for item in gc.get_objects():
        cls = type(item)
        read = readers[id(cls)] if id(cls) in readers else readers.learn(cls)
        if read is not None and handle in read(item):
            yield item


def objects_that_store(value: object) -> list[Any]:
    """The objects that have this value as an attribute."""
    referrers = gc.get_referrers(value)
    # Some keep their attributes in a dict of their own, which is then the referrer.
    dicts = [referrer for referrer in referrers if type(referrer) is dict]
    candidates = [*referrers, *gc.get_referrers(*dicts)] if dicts else referrers
    return [each for each in candidates if any(item is value for item in list(attributes(each).values()))]
