"""Whether any thread could still do something, which decides if waiting is of any use."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.scene import Scene


def _parked(frame: FrameType) -> bool:
    """Whether this innermost frame waits for something that only another thread or process can give."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    if place == ("threading", "wait"):
        local = frame.f_locals
        waiters = getattr(local.get("self"), "_waiters", ())
        return local.get("timeout") is None and local.get("waiter") in waiters
    if place == ("socket", "accept"):
        return frame.f_back is not None and frame.f_back.f_code.co_name == "accept"  # a multiprocessing one
    return False


def _runs_a_task(frame: FrameType | None) -> bool:
    """An executor's thread works for whoever submitted the task, whoever started it."""
    stack = traceback.walk_stack(frame) if frame else ()
    return any(
        (each.f_globals.get("__name__"), each.f_code.co_name) == ("concurrent.futures.thread", "run")
        for each, _ in stack
    )


def background_activity(scene: Scene, *, parts: bool = True) -> bool:
    """Whether a thread, other than those already left behind, is at work or may wake by itself.

    Without `parts`, the service threads of pools, loaders and the like do not count.
    """
    frames = sys._current_frames()
    del frames[unmocked.get_ident()]  # or this frame would hold itself, and its callers, in a cycle
    for thread in unmocked.threads():
        if thread.ident == unmocked.get_ident() or isinstance(thread, threading._DummyThread):
            continue
        birth = scene.births.of_threads.get(thread)
        frame = frames.get(thread.ident or 0)
        left_behind = birth and not birth.tenure.open and birth.tenure.owner.type in ("test", "fixture")
        part = birth and birth.whole and not parts
        if (left_behind or part) and not _runs_a_task(frame):
            continue
        if frame is None or not (_parked(frame) or _only_keeps_time(thread)):
            return True
    return False


def _only_keeps_time(thread: threading.Thread) -> bool:
    return type(thread).__module__ == "tqdm._monitor" or thread.name.startswith("pytest_timeout")
