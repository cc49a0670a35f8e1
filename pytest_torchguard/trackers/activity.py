"""Whether any thread could still do something, which decides if waiting is of any use."""

from __future__ import annotations

import sys
import threading
from types import FrameType

from pytest_torchguard.system.real import real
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


def background_activity(scene: Scene, *, parts: bool = True) -> bool:
    """Whether a thread, other than those already left behind, is at work or may wake by itself.

    Without `parts`, the service threads of pools, loaders and the like do not count.
    """
    frames = sys._current_frames()
    del frames[real.get_ident()]  # or this frame would hold itself, and its callers, in a cycle
    for thread in real.threads():
        if thread.ident == real.get_ident() or isinstance(thread, threading._DummyThread):
            continue
        birth = scene.thread_births.get(thread)
        if birth and not birth.tenure.open and birth.tenure.owner.type in ("test", "fixture"):
            continue
        if birth and birth.whole and not parts:
            continue
        frame = frames.get(thread.ident or 0)
        if frame is None or not (_parked(frame) or _only_keeps_time(thread)):
            return True
    return False


def _only_keeps_time(thread: threading.Thread) -> bool:
    return type(thread).__module__ == "tqdm._monitor" or thread.name.startswith("pytest_timeout")
