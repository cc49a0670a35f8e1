"""pytest's side: it has the children guarded, tells them who is running, and gathers what they find.

children.ask(scope, options)                # before any wider fixture's teardown
findings = children.check(scope, options)   # after the check in this process
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_torchguard.blame.check import check
from pytest_torchguard.blame.cleanup import clean_up
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.children import verdicts
from pytest_torchguard.children.child import guard_fork
from pytest_torchguard.children.descendants import Child, Descendants, Launch
from pytest_torchguard.children.entry import PTH_FILE
from pytest_torchguard.children.launching import Launcher
from pytest_torchguard.children.leftovers import unpack
from pytest_torchguard.children.records import CHECK, Check, ChildOptions, Switch
from pytest_torchguard.children.statuses import stderr_at_exit
from pytest_torchguard.model import Fault, Finding, Owner, under_rules
from pytest_torchguard.system.files import run_if_killed
from pytest_torchguard.system.log import RECORDS_LOST, Log, Mailbox
from pytest_torchguard.system.unmocked import exists, unmocked, wait_until
from pytest_torchguard.system.waking import can_be_woken, wake
from pytest_torchguard.tracking.tracked import Creation, OwnerScope, PartType

#: How long a child may take to notice a request, and then to do the check.
_SECONDS_TO_NOTICE, _SECONDS_TO_CHECK = 3, 60


class Children:
    def __init__(
        self, scopes: Scopes, exit_timeout: float, watcher: Mailbox | None, wants_children: Callable[[Owner], bool]
    ) -> None:
        self._scopes = scopes
        self._context = context = scopes.context
        self._wants_children = wants_children
        # The watcher removes its folder however the run ends.
        self._mailbox = Mailbox.create(watcher, "torchguard-children-")
        folder, options = self._mailbox.path, context.options
        if watcher is None:
            context.cleanups.enter_context(run_if_killed(*self._mailbox.removal_command()))
        context.cleanups.callback(self._mailbox.remove)
        off = (*options.kinds_off, *(kind.name for kind in scopes.kinds if kind.in_children == "never"))
        self._options = ChildOptions(folder, options.root, off, exit_timeout, options.cleanup, watcher)
        self._requests = self._options.requests()
        self._descendants = Descendants(self._options.to_parent())
        self._told = Switch(None)
        self._pth_is_installed = any(exists(f"{entry}/{PTH_FILE}") for entry in sys.path)
        #: What long-lived children have answered about the scopes that await their check.
        self._answers: dict[OwnerScope, list[Finding]] = {}
        Launcher(context, self._options, wants_children=wants_children, guard_fork=guard_fork)
        context.on_switch.append(lambda scope: context.patches.notify(CHECK, self._switched, scope))

    def _switched(self, scope: OwnerScope) -> None:
        request = Switch(scope.owner if self._wants_children(scope.owner) else None, scope in self._scopes.fixtures)
        if request != self._told and not scope.is_import:
            self._told = request
            self._requests.append(request)

    # Long-lived children

    def ask(self, scope: OwnerScope, options: CheckOptions) -> None:
        """Ask the children of wider fixtures what the scope's owner has left in them."""
        if scope not in self._answers and self._wants_children(scope.owner):
            with self._context.clock.paused():
                self._answers[scope] = self._context.patches.notify(CHECK, self._ask, scope.owner, options) or []

    def _ask(self, owner: Owner, options: CheckOptions) -> list[Finding]:
        descendants, grace = self._descendants, options.grace
        descendants.catch_up()
        self._hand_to_fixtures(owner)
        asked = {
            child: launch
            for launch in descendants.launches.values()
            if descendants.top_of(launch).owner != owner and launch.owner != owner
            for child in descendants.pythons_of(launch)
            if child.listening
        }
        for child in asked:
            child.answers.clear()

        def unanswered() -> list[Child]:
            descendants.catch_up()
            waiting = [child for child in asked if owner not in child.answers and self._still_listens(child)]
            for child in waiting:
                if not child.checking and can_be_woken(self._options.waiting(child.pid)):
                    wake(child.pid)
            return waiting

        self._request_check(owner, list(asked), options, at_once=False)
        wait_until(lambda: all(child.silent for child in unanswered()), grace)
        if busy := [child for child in unanswered() if not child.checking]:
            self._request_check(owner, busy, options, at_once=True)
            wait_until(lambda: all(child.silent or child.checking for child in unanswered()), _SECONDS_TO_NOTICE)
        wait_until(lambda: not any(child.checking for child in unanswered()), grace + _SECONDS_TO_CHECK)

        findings = [finding for child in asked for finding in child.answers.get(owner, ())]
        for child in unanswered():
            child.silent = True
            fix = "Let its tasks end within the test. It answers while it waits on a Queue, a Pipe, a socket or stdin."
            note = replace(verdicts.unchecked(asked[child], child.pid, "it did not answer", fix), owner=owner)
            findings.append(under_rules(note, options.rules))
        return findings

    def _request_check(self, owner: Owner, children: list[Child], options: CheckOptions, *, at_once: bool) -> None:
        if self._descendants.launches:
            self._requests.append(
                Check(owner, tuple(child.pid for child in children), options.rules, options.grace, at_once)
            )

    def _still_listens(self, child: Child) -> bool:
        info = self._context.system.process(child.pid) if child.listening else None
        child.listening = bool(info and not info.zombie and info.started <= child.started_by)  # or its pid is another's
        return child.listening

    def _hand_to_fixtures(self, owner: Owner) -> None:
        """A pool may start its workers in a test. The check has given them to the fixture that holds the pool."""
        descendants = self._descendants
        # A process that was started inside another fixture's child is not handed over: it is a leak in that child.
        launches = [launch for launch in descendants.launches.values() if descendants.top_of(launch).owner == owner]
        running = [each for each in launches if each.owner == owner and descendants.process_of(each).status is None]
        for launch in running:
            launch.owner = self._holder_of(descendants.top_of(launch).record.pid) or owner

    def _holder_of(self, pid: int | None) -> Owner | None:
        for item in reversed(self._scopes.known()):
            if item.part_type is PartType.PROCESS and ("number", pid) in item.handles():
                return item.creation.scope.owner
        return None

    # The verdict

    def check(self, scope: OwnerScope, options: CheckOptions) -> list[Finding]:
        self.ask(scope, options)
        found = self._answers.pop(scope, [])
        if self._wants_children(scope.owner):
            with self._context.clock.paused():
                found += self._context.patches.notify(CHECK, self._judge_launches, scope.owner, options) or []
        if not self._mailbox.is_whole():
            self._context.faults.setdefault(CHECK, Fault(RECORDS_LOST))
        return verdicts.merged(found)

    def _judge_launches(self, owner: Owner, options: CheckOptions) -> list[Finding]:
        descendants = self._descendants
        descendants.catch_up()
        # A pool that the owner has left running is a leak already. Later tests may use it, so it is still asked.
        launches = [
            launch
            for launch in descendants.launches.values()
            if launch.owner == owner and not any(map(self._still_listens, descendants.pythons_of(launch)))
        ]
        findings = [under_rules(finding, options.rules) for launch in launches for finding in self._judge(launch)]
        findings += self._left_by(
            [child for launch in launches for child in descendants.pythons_of(launch)], owner, options
        )
        for launch in launches:
            self._forget(launch)
        return findings

    def _forget(self, launch: Launch) -> None:
        files: list[Log] = [self._options.config(launch.record.config.launch)]
        for child in self._descendants.pythons_of(launch):
            self._options.mailbox(child.pid).remove()
            files.append(self._options.waiting(child.pid))
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                unmocked.unlink(file.path)
        self._descendants.forget(launch)

    def _left_by(self, children: list[Child], owner: Owner, options: CheckOptions) -> list[Finding]:
        scope = OwnerScope(owner)
        for child in children:
            for packed, stack in child.left or ():
                if child.work:
                    scope.tracked[unpack(packed, Creation(scope, stack), child.work.process)] = None
        found = check(self._scopes, scope, CheckOptions(options.rules, options.grace)) if scope.tracked else []
        findings = [each.finding for each in found]
        if found and self._options.cleanup:
            findings = clean_up(self._scopes, scope, found)
        self._scopes.close(scope)
        return findings

    def _judge(self, launch: Launch) -> Iterator[Finding]:
        record, descendants = launch.record, self._descendants
        process, pythons = descendants.process_of(launch), descendants.pythons_of(launch)
        stopped_early = process.status is None or process.status < 0
        if record.is_python and not (pythons or stopped_early):
            fix = "Install the plugin in that interpreter, and run it without -S."
            yield verdicts.unchecked(launch, record.pid, "the plugin did not start in it", fix)
        elif not (pythons or self._pth_is_installed):
            self._context.unchecked.add(f"{PTH_FILE} is not installed, so Pythons behind a command are unchecked")
        for child in pythons:
            for name, fault in child.faults.items():
                reason = f"a fault switched off {name}: {fault.message}"
                yield verdicts.unchecked(launch, child.pid, reason, "Please report this as a bug in the plugin.")
            if child.work and child.work.succeeded and self._options.exit_timeout:
                yield from self._judge_exit(child, launch, is_last=child is pythons[-1])
            if child.status is not None and child.status > 0:
                child.left = []  # its work has failed after all, by `sys.exit(1)`

    def _judge_exit(self, child: Child, launch: Launch, *, is_last: bool) -> Iterator[Finding]:
        descendants, shell = self._descendants, self._descendants.process_of(launch)
        if child.status is None and shell is not child and shell.status is not None:
            child.status = verdicts.status_through_shell(shell.status) if is_last else 0
            child.stderr = stderr_at_exit(child.pid, self._options, self._context.system)
        if child.status is not None:
            piped = shell.piped or descendants.process_of(descendants.top_of(launch)).piped
            mailbox = self._options.mailbox(child.pid)
            yield from verdicts.exit_findings(child, launch, piped, mailbox, self._context.sources)
        elif self._context.system.process(child.pid) is None:  # otherwise it is a leak, and reported as one
            yield verdicts.unchecked(launch, child.pid, "nobody waited for its exit", "Wait for it: process.join().")
