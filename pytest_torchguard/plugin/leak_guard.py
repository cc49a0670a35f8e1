"""The object behind the `leak_guard` fixture."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import pytest

from pytest_torchguard.blame.check import check, preview
from pytest_torchguard.blame.findings import Reported
from pytest_torchguard.blame.growth import check_growth
from pytest_torchguard.model import Finding
from pytest_torchguard.plugin.guard import Guard, RunningTest
from pytest_torchguard.policy.rules import quoted
from pytest_torchguard.policy.settings import LARGEST_NUMBER, MarkOptions
from pytest_torchguard.report.message import messages

__tracebackhide__ = True


class LeakGuard:
    """Leak checks inside a test. Where the test is not guarded, they check nothing."""

    def __init__(self, guard: Guard | None) -> None:
        test = guard.test if guard else None
        self._checks = _Checks(guard, test, test.marks) if guard and test and test.marks else None

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Fail the test unless all that this block makes is gone at its end."""
        with self._checks.block() if self._checks else contextlib.nullcontext():
            yield

    def assert_steady(self, function: Callable[[], object], warmup: int = 3, repeats: int = 5) -> None:
        """Call it `warmup` times, then fail if any kind's live total rises on each of `repeats` more calls."""
        for name, value, least in ("warmup", warmup, 0), ("repeats", repeats, 1):
            if not isinstance(value, int) or not least <= value <= LARGEST_NUMBER:
                raise ValueError(
                    f"{name} must be a whole number from {least} to {LARGEST_NUMBER:,}, not {quoted(value)}"
                )
        if self._checks:
            self._checks.assert_steady(function, warmup, repeats)
        else:
            for _ in range(warmup + repeats):
                function()

    def findings(self) -> list[Finding]:
        """What would be reported if the test ended now, leaving out notes and what is accepted."""
        return self._checks.findings() if self._checks else []


class _Checks:
    def __init__(self, guard: Guard, test: RunningTest, marks: MarkOptions) -> None:
        self._scopes = guard.scopes
        self._policy = guard.policy
        self._memory = guard.memory
        self._test = test
        self._marks = marks
        self._options = guard.options_inside_test(marks)
        self._callers: set[object] = set()

    def _on_the_clock_if_repeated(self) -> contextlib.AbstractContextManager[None]:
        """Only a line's first check is off the test's clock. Otherwise a loop that polls would never time out."""
        context = self._scopes.context
        caller = context.creation().stack
        is_repeated = caller in self._callers
        self._callers.add(caller)
        return context.clock.unpausable() if is_repeated else contextlib.nullcontext()

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        with self._scopes.inner() as scope:
            kept_since = self._memory.begin_block(scope.owner, self._marks) if self._memory else list
            yield
            with self._on_the_clock_if_repeated():
                self._report([*check(self._scopes, scope, self._options), *kept_since()])

    def assert_steady(self, function: Callable[[], object], warmup: int, repeats: int) -> None:
        with self._on_the_clock_if_repeated():
            self._report(check_growth(self._scopes, function, warmup, repeats, self._options))

    def findings(self) -> list[Finding]:
        self._scopes.poll()
        test = self._test
        # Leave out what function fixtures created: at the real end of the test they are torn down first.
        own = [scope for scope in dict.fromkeys(self._scopes.entered) if scope.owner == test.scope.owner]
        tracked = [item for scope in own for item in scope.tracked if item not in test.from_setup]
        with self._on_the_clock_if_repeated():
            findings = [each.finding for each in preview(self._scopes, tracked, self._options)]
        return self._policy.unaccepted(findings)

    def _report(self, reported: list[Reported]) -> None:
        failing = []
        for each, finding in zip(reported, self._policy.conclude([each.finding for each in reported]), strict=True):
            if self._policy.fails(finding):
                each = each._replace(finding=replace(finding, raised=True))
                failing.append(each.finding)
            self._test.found_inside.append(each)  # any other is judged again at the end, with all that the test leaves
            for part in each.parts if self._policy.settings.cleanup else ():
                part.creation.scope = self._test.scope  # it is undone only after the test, which may still use it
        if failing:
            pytest.fail(messages(failing, self._policy.settings), pytrace=False)
