"""The time limit of the running test."""

from __future__ import annotations

import contextlib


class Clock:
    """Here there is no limit. The plugin has the version for pytest-timeout."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Around slow work of our own, which must not count towards the limit."""
        return contextlib.nullcontext()

    def timing(self) -> contextlib.AbstractContextManager[None]:
        """Around what may run the user's code, such as a finalizer. If that hangs, the limit must still end it."""
        return contextlib.nullcontext()

    def unpausable(self) -> contextlib.AbstractContextManager[None]:
        """Around work of ours that counts all the same."""
        return contextlib.nullcontext()
