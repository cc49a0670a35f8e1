"""Errors in what the user wrote."""

from collections.abc import Iterable


class BadInput(Exception):
    """The message names the place, and is shown as a usage error."""


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    import difflib

    choices = list(valid)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
