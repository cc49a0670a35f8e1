"""An error that a library stores keeps the local variables of all its callers. The test can't release those."""

from __future__ import annotations

import gc
from types import FrameType, TracebackType

from pytest_torchguard.blame.groups import Group
from pytest_torchguard.blame.holders import chains_to
from pytest_torchguard.heap import roots
from pytest_torchguard.heap.handles import is_a
from pytest_torchguard.heap.tensors import instances
from pytest_torchguard.heap.walk import Walk
from pytest_torchguard.system.exceptions import clear_frame
from pytest_torchguard.tracking.context import TrackerContext
from pytest_torchguard.tracking.tracked import OwnerScope


def clear_stored_tracebacks(groups: list[Group], scope: OwnerScope, context: TrackerContext) -> bool:
    """Let go of the owner's locals in errors that it did not catch or store itself. Returns whether there were any."""
    # What the user's code has stored stays, unless an import did it. That spares most leaks the scan of the heap.
    stored = set(chains_to(groups, roots.user_globals(context.sources), context, Walk.nearby, _passes_no_import))
    groups = [group for group in groups if group not in stored]
    making = {(file, function) for group in groups for file, _, function in group.main_part.creation.stack}
    making |= {(scope.code.co_filename, scope.code.co_name)} if groups and scope.code else set()
    tracebacks = list(instances(gc.get_objects(), TracebackType)) if making else []
    inner = {id(each.tb_next) for each in tracebacks}
    cleared = False
    for traceback in tracebacks:
        # A traceback begins with the frame that has caught the error.
        if id(traceback) not in inner and traceback.tb_frame.f_code is not scope.code:
            callers = list(roots.frames_from(traceback.tb_frame))
            if any((each.f_code.co_filename, each.f_code.co_name) in making for each in callers[1:]):
                with context.clock.timing():
                    cleared |= any(list(map(clear_frame, callers)))
    return cleared


def _passes_no_import(handle: object, chain: list[object]) -> bool:
    frames = (link for link in chain if type(link) is FrameType)
    return not (any(is_a(link, ImportError) for link in chain) or any(f.f_code.co_name == "<module>" for f in frames))
