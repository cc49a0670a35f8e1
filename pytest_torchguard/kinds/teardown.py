"""Exceptions that are ignored in a finalizer or a thread, if they pass through torch or multiprocessing."""

import traceback
from typing import Any

from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.kind import Kind, Tracker
from pytest_torchguard.tracking.tracked import Creation, Description, Event

_PACKAGES = ("torch", "torchdata", "multiprocessing")


class IgnoredErrors(Tracker):
    def __init__(self, context: TrackerContext) -> None:
        super().__init__(context)
        context.error_hooks.listen(lambda args, where: context.patches.notify("teardown", self._record, args, where))

    def _record(self, args: Any, where: str) -> bool:
        """Returns whether to hide the error from the test runner."""
        context = self.context
        if not context.current.guarded or issubclass(args.exc_type, (Warning, SystemExit, KeyboardInterrupt)):
            return False
        if unmocked.get_ident() != context.test_thread and not context.creation_of_this_thread().scope.open:
            return False  # a thread that another test left behind
        code_origin, walk = context.sources.code_origin, traceback.walk_tb(args.exc_traceback)
        frames = [
            (frame, line) for frame, line in walk if code_origin(frame.f_code.co_filename) is not CodeOrigin.PLUGIN
        ]
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        if not any(module.partition(".")[0] in _PACKAGES for module in modules):
            return False
        raised = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in reversed(frames)]
        creation = context.creation()
        error = traceback.format_exception_only(args.exc_type, args.exc_value)[-1].strip().partition("\n")[0]
        route = " > ".join(function for _, _, function in reversed(raised) if "bootstrap" not in function)
        details = [("raised in", route)]
        if caller := context.sources.origin(creation.stack):
            details.append(("set off by", str(caller)))
        subject = "worker_gone" if any(f[2] == "rebuild_storage_fd" for f in raised) else "ignored_error"
        summary = f"an error was ignored in {where}: {error}"
        description = Description(
            args.exc_type.__name__, subject, summary=summary, details=tuple(details), action="raised"
        )
        context.add(Event("teardown", Creation(context.current, (*raised, *creation.stack)), description))
        return context.options.hide_reported_errors


KIND = Kind(
    "teardown",
    IgnoredErrors,
    uses=("process", "dataloader"),
    stable_names=True,
    in_children="tasks",
    advice={
        "worker_died": (
            "Leave a loader's workers to the loader: drop it to stop them. If a copy of a wrapper stops them, "
            "do not copy it. If nothing did, look for a crash or an OOM kill."
        ),
        "worker_gone": (
            "The worker exited while its batch was still queued. Do not read batches in a finalizer: "
            "drop the iterator, or finish it in a close() that you call."
        ),
        "ignored_error": "Catch the error where it is raised, or clean up in a close() that you call.",
    },
)
