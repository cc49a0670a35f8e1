"""What a failed test is told about the earlier leaks that caused its error, or may have."""

import re
import traceback

from pytest_torchguard.blame.scopes import MOST_REMEMBERED, Scopes
from pytest_torchguard.system.exceptions import chain_of
from pytest_torchguard.tracking.explanations import Explanation, Failure


def causes_of(error: BaseException, stderr: str, scopes: Scopes, with_leads: bool) -> list[str]:
    """`stderr` is the test's captured output, where a child process's error ends up."""
    scopes.poll()
    known = scopes.known()
    lines: list[str] = []
    if found := _explanation(error, stderr, [each for kind in scopes.kinds for each in kind.explanations]):
        explanation, text = found
        lines += explanation.lines(Failure(text, known, scopes.context))
    leads = [line for kind in scopes.kinds if with_leads for line in kind.leads(Failure("", known, scopes.context))]
    if (lines or leads) and len(scopes.past) == MOST_REMEMBERED:
        lines.append(f"Only the latest {MOST_REMEMBERED:,} resources of earlier tests are remembered.")
    return lines + leads


def _explanation(error: BaseException, stderr: str, explanations: list[Explanation]) -> tuple[Explanation, str] | None:
    """The first that fits, with the text that it fits."""
    chain = chain_of(error)
    own_text = "\n".join(line for link in chain for line in traceback.format_exception_only(type(link), link))
    for text, errors in (own_text, chain), (stderr, []):
        for explanation in explanations:
            if re.search(explanation.pattern, text) or any(_was_raised_in(link, explanation) for link in errors):
                return explanation, text
    return None


def _was_raised_in(error: BaseException, explanation: Explanation) -> bool:
    function, types = explanation.raised_in
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, types) and any(frame.f_code.co_name == function for frame, _ in frames)
