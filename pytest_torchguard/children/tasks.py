"""Inside a long-lived child, such as a pool's worker: following which test is running, and checking it when asked.

A child is starting until it first waits for a task. From then on its main thread follows the requests whenever it
waits. A thread of our own would see other thread-local settings, and would make the child's own forks unsafe.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from pytest_torchguard.blame.check import check
from pytest_torchguard.blame.cleanup import clean_up, not_undone
from pytest_torchguard.blame.options import CheckOptions, RunnerReferences
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.children.records import Check, Checked, Checking, ChildConfig, Listening, Switch
from pytest_torchguard.heap.roots import frames_from, locals_of
from pytest_torchguard.model import ChildProcess, Finding, Owner
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.tracked import OwnerScope


class _LoopVariables(RunnerReferences):
    """The locals of the functions that wait for the next task. They hold the last task and its result until then."""

    def __init__(self, frame: FrameType | None) -> None:
        self._frame = frame

    def permanent(self) -> list[object]:
        # Only functions: a module's locals are its globals.
        functions = [frame for frame in frames_from(self._frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED]
        return [value for frame in functions for value in locals_of(frame).values()]


class Tasks:
    def __init__(self, scopes: Scopes, config: ChildConfig, process: Callable[[], ChildProcess]) -> None:
        self._scopes = scopes
        self._config = config
        self._process = process
        self._pid = unmocked.getpid()
        self._to_parent = config.options.to_parent()
        self._requests = config.options.requests(config.requests_from)
        #: What it makes while it starts, and what it makes for each owner after that.
        self.start_up = OwnerScope(config.owner, guarded=True)
        self.by_owner: dict[Owner, OwnerScope] = {}
        self._running: OwnerScope | None = self.start_up
        self._pending: Check | None = None
        self.is_listening = False
        #: False in the middle of `follow_requests`, and once the child's work has ended.
        self.can_follow = True
        scopes.enter(self.start_up)

    def listen(self) -> None:
        if not self.is_listening:
            self.is_listening = True
            self._switch_to(self._config.owner)
            unmocked.close(self._config.options.waiting(self._pid).open())
            self._to_parent.append(Listening(self._pid, self._scopes.context.system.now()[1]))

    def follow_requests(self, frame: FrameType | None, is_idle: bool) -> None:
        try:
            self.can_follow = False
            for request in self._requests.unread():
                if self._pending and not (isinstance(request, Check) and request.owner == self._pending.owner):
                    self._reply(self._pending, [])  # too late, but it shows that this child answers again
                if isinstance(request, Switch):
                    self._switch_to(request.owner)
                elif self._pid in request.pids:
                    self._pending = request
                elif not request.at_once:
                    self._close(request.owner)
            if self._pending:
                self._answer(self._pending, frame, is_idle)
        finally:
            self.can_follow = True

    def _switch_to(self, owner: Owner | None) -> None:
        if self._running:
            self._scopes.leave(self._running)
        self._running = owner and self.by_owner.setdefault(owner, OwnerScope(owner, guarded=True))
        if self._running:
            self._scopes.enter(self._running)

    def _answer(self, request: Check, frame: FrameType | None, is_idle: bool) -> None:
        self._scopes.poll()
        scope, findings = self.by_owner.get(request.owner), []
        if scope and self._scopes.context.alive(scope.tracked):
            if not (is_idle or request.at_once):
                return  # it may be cleaning up after the task whose result it has sent
            self._to_parent.append(Checking(self._pid))
            options = CheckOptions(request.rules, request.grace, _LoopVariables(frame))
            findings = [replace(each, processes=(self._process(),)) for each in self._check(scope, options, is_idle)]
        self._reply(request, findings)

    def _reply(self, request: Check, findings: list[Finding]) -> None:
        self._pending = None
        self._close(request.owner)
        self._to_parent.append(Checked(self._pid, request.owner, findings))

    def _check(self, scope: OwnerScope, options: CheckOptions, is_idle: bool) -> list[Finding]:
        reported = check(self._scopes, scope, options)
        if not (reported and self._config.options.cleanup):
            return [each.finding for each in reported]
        if is_idle:
            return clean_up(self._scopes, scope, reported)
        return not_undone(reported, "the child may be in the middle of a task that uses it")

    def _close(self, owner: Owner) -> None:
        if scope := self.by_owner.pop(owner, None):
            self._scopes.close(scope)
