"""The wording of a proven cause."""

from pytest_torchguard.model import Finding, Resource, counted
from pytest_torchguard.order.causes import Cause
from pytest_torchguard.order.endings import HANGS, PASSES, in_words
from pytest_torchguard.order.trials import describe

_NOTHING_FOUND = "nothing was found. It may be native state, such as a thread pool, or a file"
_PROVEN = "Only the cause is proven: not all that it changed need matter."
_FIXES = {
    "test": "Have the test put back what it changes, as with monkeypatch, or work on a copy.",
    "fixture": "Have the fixture put back what it changes when it is torn down, or give it a narrower scope.",
    "collection": "Move what the file does as it is imported into a fixture that puts it back.",
}
_FIX_FOR_A_NEED = "Have the test that needs this set it up for itself, as in a fixture."


def note_of(cause: Cause, replay: list[str], command: str, patience: float) -> Finding:
    """`replay` are the arguments of the `command` that shows it. After `patience` seconds a replayed test has hung."""
    victim, evidence = cause.victim, cause.evidence
    owners = list(cause.fixtures.values()) if cause.fixtures else cause.parts
    prefixes = {"fixture": "the fixture ", "collection": "the import of "}
    names = " and ".join(prefixes.get(owner.type, "") + owner.name for owner in owners) + " together" * bool(owners[1:])
    changed, is_needed = evidence.observations.changes_for(victim.nodeid), victim.ending == PASSES
    rows = {
        "set up by": cause.parts[0].name if cause.fixtures else "",
        "changed": "\n".join(changed) or _NOTHING_FOUND * (not evidence.observations.fault),
        "not checked": evidence.observations.fault and f"all that it changed: {evidence.observations.fault}",
        "how sure": _how_sure(cause),
        "assumed": f"a test hangs at its timeout, or after {patience:.0f} s"
        * (HANGS in (victim.ending, evidence.alone)),
        "see it": command,
    }
    return Finding(
        "order",
        "note",
        owners[-1],
        f"{victim.nodeid} {describe(evidence.alone, victim)} alone, and {in_words(victim.ending)} after {names}",
        "needed" if is_needed else "polluter",
        resources=(Resource("order", victim.nodeid),),
        details=tuple((label, text) for label, text in rows.items() if text),
        fix=" ".join([_FIX_FOR_A_NEED if is_needed else _FIXES[owners[-1].type], *[_PROVEN] * bool(changed)]),
        victim=victim.nodeid,
        replay=tuple(replay),
        changed=tuple(changed),
    )


def _how_sure(cause: Cause) -> str:
    shown, replays = cause.evidence.shown, cause.evidence.replays
    lines = [f"it does not always happen: {shown} of {replays} replays with this cause showed it"] * (shown < replays)
    lines += [f"it shared its replays with {counted(cause.beside, 'other victim')}"] * bool(cause.beside)
    return "\n".join(lines)
