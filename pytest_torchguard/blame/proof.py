"""No failure without proof: what may be no leak at all is only a note, or a warning."""

from pytest_torchguard.blame.device_memory import find_tensors
from pytest_torchguard.blame.groups import Group, Leak
from pytest_torchguard.blame.holders import held_by_python, kept_for_reuse
from pytest_torchguard.blame.native_objects import new_in_user_globals
from pytest_torchguard.tracking.context import TrackerContext


def look_for_holders(leaks: list[Leak], context: TrackerContext) -> None:
    """Set `unheld` on each group that needs a Python holder to count as a leak."""
    groups = [leak.group for leak in leaks if leak.group.unheld is None and leak.needs_holder]
    if on_device := [group for group in groups if group.kind == "cuda"]:
        find_tensors(on_device, context.sources)
    groups = [group for group in groups if group.unheld is None]
    held = held_by_python(groups, context.sources) if groups else set()
    for group in groups:
        group.unheld = group not in held


def mark_unproven(leaks: list[Leak], context: TrackerContext) -> None:
    """Give each leak that is unproven the reason why it does not fail."""
    alive = [leak for leak in leaks if leak.ended_by is None]
    look_for_holders(alive, context)
    native = {leak for leak in alive if leak.group.unheld and leak.group.main_part.native}
    # If a new native object already accounts for a proven descriptor, it is no evidence for the others.
    accounted_for = any(leak.kind == "fd" and not leak.group.unheld for leak in alive)
    has_likely_holder = bool(native and not accounted_for and new_in_user_globals(context))
    for leak in alive:
        if leak in native and has_likely_holder:
            leak.warn_reason = "native code opened it, so its holder is likely but not certain"
        elif leak.group.unheld:
            leak.note_reason = leak.descriptions[0].unheld_reason
        elif _is_reused_pool(leak.group, context):
            leak.note_reason = "the library that made it keeps it for later calls"


def _is_reused_pool(group: Group, context: TrackerContext) -> bool:
    return bool(group.composite and group.composite.type.reusable) and kept_for_reuse(group, context.sources)
