"""The summary's lines about the baseline."""

from collections.abc import Iterator, Sequence

from pytest_torchguard.model import BaselineReview, counted, printable
from pytest_torchguard.policy.settings import Settings

_ENTRIES_SHOWN = 10
#: An update is rare, and its user wants to see what it did.
_CHANGES_SHOWN = 50


def _listed(lines: Sequence[str], most: int, settings: Settings) -> Iterator[str]:
    shown = lines if settings.verbose else lines[:most]
    yield from (printable(f"    {line}") for line in shown)
    if len(shown) < len(lines):
        yield f"    and {len(lines) - len(shown)} more; -v shows all"


def change_lines(review: BaselineReview, settings: Settings) -> Iterator[str]:
    """What an update has changed, or would drop."""
    if review.stale:
        yield f"{counted(len(review.stale), 'stale baseline entry')}; remove with {settings.flag('update-baseline')}:"
        yield from _listed(review.stale, _ENTRIES_SHOWN, settings)
    for entries, words, sign in (review.added, "added to", "+"), (review.removed, "removed from", "-"):
        if entries:
            yield f"{counted(len(entries), 'entry')} {words} the baseline:"
            yield from _listed([f"{sign} {entry}" for entry in entries], _CHANGES_SHOWN, settings)
    if review.renamed:
        looks = "looks" if len(review.renamed) == 1 else "look"
        yield f"{counted(len(review.renamed), 'entry')} {looks} renamed; an update keeps a comment with its entry:"
        pairs = [line for old, new in review.renamed.items() for line in (f"was  {old}", f"is   {new}")]
        yield from _listed(pairs, 2 * _ENTRIES_SHOWN, settings)


def review_lines(review: BaselineReview, settings: Settings, *, with_unconfirmed: bool) -> Iterator[str]:
    """One run is often meant to be a part of the suite, so only a merge lists what it can't confirm."""
    yield from change_lines(review, settings)
    if with_unconfirmed and review.unconfirmed:
        yield f"{counted(len(review.unconfirmed), 'unused baseline entry')} can't be confirmed as stale:"
        yield from _listed([f"{entry}  # {why}" for entry, why in review.unconfirmed.items()], _ENTRIES_SHOWN, settings)
    if review.uncounted:
        lack = "lacks a count, and accepts" if review.uncounted == 1 else "lack a count, and accept"
        fix = f"{settings.flag('update-baseline')} adds it once all of the owner's tests have passed"
        yield f"{counted(review.uncounted, 'baseline entry')} {lack} any amount; {fix}"
