"""What must be decided before any conftest is imported: whether this run gets a watcher."""

import os
from typing import NamedTuple

import pytest

from pytest_torchguard.plugin import watching
from pytest_torchguard.plugin.configuration import read_settings
from pytest_torchguard.policy.rules import BadInput
from pytest_torchguard.system.log import MAILBOX_VARIABLE, Mailbox
from pytest_torchguard.watcher.launch import watch_this_run


class Start(NamedTuple):
    """How a run began in which tests are likely to be guarded. Tracking then starts before collection."""

    mailbox: Mailbox | None = None
    unwatched: str = ""
    replaying: bool = False


def start(config: pytest.Config, marks_in_sight: bool) -> Start | None:
    options = config.known_args_namespace
    if path := os.environ.pop(MAILBOX_VARIABLE, None):
        mailbox = Mailbox(path)
        if replaying := mailbox.has("request"):
            from pytest_torchguard.plugin.replaying import neutralise

            neutralise(options)
        return Start(mailbox, replaying=replaying)
    try:
        settings = read_settings(config, options)
    except BadInput:
        return None  # it is read again, and reported, once all options are known
    if not (settings.guard_all or settings.stall or marks_in_sight) or not watching.runs_tests(options):
        return None
    if unwatched := watching.why_unwatchable(config, settings):
        return Start(unwatched=unwatched)
    try:
        return Start(watch_this_run())
    except OSError as error:
        return Start(unwatched=f"the watcher could not start: {error}")
