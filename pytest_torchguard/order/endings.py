"""How a test has ended, as a text that is equal in two runs if it has ended the same way. No report shows that text."""

import os
import traceback

from pytest_torchguard.model import ProcessEnd, TestRecord
from pytest_torchguard.system.exits import ending
from pytest_torchguard.system.faults import came_from_signal_handler
from pytest_torchguard.system.log import Mailbox
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles

PASSES, IS_SKIPPED, HANGS, IS_NOT_COLLECTED = "passes", "is skipped", "hangs", "can't be collected"
CRASHES = "crashes"
#: pytest-timeout's thread method leaves no report, so the test's node id is posted under this name.
TIMED_OUT = "timed out"
_WORDS_COMPARED = 6


def failure_of(error: BaseException, message: str, sources: SourceFiles) -> str:
    """Its type, its first and last line in the project, and its first words. Values and paths differ between runs."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if sources.code_origin(frame[0]) is CodeOrigin.USER] or frames
    strikes_anywhere = isinstance(error, RecursionError) or came_from_signal_handler(error)
    lines = [f"{os.path.basename(file)}:{line}" for file, line in own[:1] + ([] if strikes_anywhere else own[-1:])]
    words = [] if strikes_anywhere or isinstance(error, AssertionError) else [*filter(str.isalpha, message.split())]
    return " ".join([type(error).__name__, *lines, *words[:_WORDS_COMPARED]])


def ending_of(test: TestRecord) -> str:
    """Of one that has finished. If only the guard has failed it, it has passed."""
    return test.failure or (IS_SKIPPED if test.outcome == "skipped" else PASSES)


def ending_of_unfinished(nodeid: str, end: ProcessEnd, mailbox: Mailbox) -> str:
    """Of the test that was running when its process ended."""
    return HANGS if end.hung or mailbox.last(TIMED_OUT) == nodeid else f"{CRASHES}: {ending(end.status)}"


def in_words(how: str) -> str:
    return next(
        (each for each in (PASSES, IS_SKIPPED, HANGS, IS_NOT_COLLECTED, CRASHES) if how.startswith(each)), "fails"
    )
