"""Exceptions that are ignored in a finalizer or a thread, if they pass through torch or multiprocessing."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable
from typing import Any

from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Event, Facts, Suspect
from pytest_torchguard.trackers.births import Birth
from pytest_torchguard.trackers.scene import Scene

_PACKAGES = ("torch", "torchdata", "multiprocessing")
_HOOKS = {"unraisablehook": (sys, "a finalizer"), "excepthook": (threading, "a thread")}


class IgnoredErrors:
    kinds: tuple[str, ...] = ("teardown",)

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._events: list[Suspect] = []
        for name, (module, where) in _HOOKS.items():
            scene.patches.set(module, name, self._hook(getattr(module, name), where))
        scene.error_hook_replaced = self._hook_again

    def _hook_again(self, name: str) -> None:
        """Whoever replaced ours will put it back, so this needs no undoing."""
        module, where = _HOOKS[name]
        setattr(module, name, self._hook(getattr(module, name), where))

    def _hook(self, previous: Call, where: str) -> Call:
        def hook(args: Any) -> None:
            # What becomes a finding is not passed on, or pytest would show it a second time.
            scene = self._scene
            if not (scene.patches.notify("teardown", self._record, args, where) and scene.intercept_errors):
                previous(args)

        return hook

    def _record(self, args: Any, where: str) -> bool:
        scene = self._scene
        if not scene.current.guarded or issubclass(args.exc_type, (Warning, SystemExit, KeyboardInterrupt)):
            return False
        if unmocked.get_ident() != scene.runner and not scene.births.of_this_thread().tenure.open:
            return False  # a thread that another test left behind
        author, walk = scene.sources.code_origin, traceback.walk_tb(args.exc_traceback)
        frames = [(frame, line) for frame, line in walk if author(frame.f_code.co_filename) is not CodeOrigin.PLUGIN]
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        if not any(module.partition(".")[0] in _PACKAGES for module in modules):
            return False
        raised = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in reversed(frames)]
        birth = scene.birth()
        error = traceback.format_exception_only(args.exc_type, args.exc_value)[-1].strip().partition("\n")[0]
        route = " > ".join(function for _, _, function in reversed(raised) if "bootstrap" not in function)
        details = [("raised in", route)]
        if caller := scene.sources.origin(birth.stack):
            details.append(("set off by", f"{caller.file}:{caller.line} in {caller.function}"))
        subject = "worker_gone" if any(f[2] == "rebuild_storage_fd" for f in raised) else "ignored_error"
        summary = f"an error was ignored in {where}: {error}"
        facts = Facts(args.exc_type.__name__, subject, summary=summary, details=tuple(details))
        self._events.append(Event("teardown", Birth(scene.current, (*raised, *birth.stack)), facts))
        return True

    def poll(self) -> Iterable[Suspect]:
        events, self._events = self._events, []
        return events
