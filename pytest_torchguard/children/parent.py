"""pytest's side: it has the children guarded, tells them who is running, and gathers what they find.

children.ask(scope, options)                          # before any wider fixture's teardown
findings = children.check(scope, options, findings)   # after `Monitor.check`
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_torchguard.blame.monitor import Monitor
from pytest_torchguard.blame.options import CheckOptions
from pytest_torchguard.children import verdicts
from pytest_torchguard.children.child import guard_fork
from pytest_torchguard.children.family import Child, Family, Launch
from pytest_torchguard.children.launching import Launcher
from pytest_torchguard.children.records import CHECK, Check, ChildOptions, Switch
from pytest_torchguard.children.statuses import stderr_at_exit
from pytest_torchguard.children.tasks import order_signal
from pytest_torchguard.kinds.exit import UNREAD_STATUS
from pytest_torchguard.model import Finding, Owner
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.tracked import OwnerScope, Rank

#: How long a child may take to notice an order, and then to do the check.
_SECONDS_TO_NOTICE, _SECONDS_TO_CHECK = 3, 60


class Children:
    def __init__(self, monitor: Monitor, exit_timeout: float, wants_children: Callable[[Owner], bool]) -> None:
        self._monitor = monitor
        self._context = context = monitor.context
        self._wants_children = wants_children
        folder = tempfile.mkdtemp(prefix="torchguard-children-")
        context.cleanups.callback(shutil.rmtree, folder, ignore_errors=True)
        off = (*context.options.kinds_off, "memory", "disk")  # only pytest's own process measures those
        self._options = ChildOptions(folder, context.options.root, off, 0 if "exit" in off else exit_timeout)
        self._orders = self._options.orders()
        self._family = Family(self._options.news())
        self._told = Switch(None)
        #: What long-lived children have answered about the scopes that await their check.
        self._answers: dict[OwnerScope, list[Finding]] = {}
        Launcher(context, self._options, wants_children=wants_children, guard_fork=guard_fork)
        context.on_switch.append(lambda scope: context.patches.notify(CHECK, self._switched, scope))

    def _switched(self, scope: OwnerScope) -> None:
        order = Switch(scope.owner if self._wants_children(scope.owner) else None, self._monitor.has_fixture(scope))
        if order != self._told and not scope.is_import:
            self._told = order
            self._orders.post(order)
            self._family.catch_up()  # after the order, so that a child that begins to listen now can't miss it
            self._signal([child for child in self._family.children.values() if child.listening])

    def _signal(self, children: list[Child]) -> None:
        for child in children:
            if self._is_running(child.pid):
                with contextlib.suppress(OSError):
                    unmocked.kill(child.pid, order_signal())
            else:
                child.listening = False

    def _is_running(self, pid: int) -> bool:
        info = self._context.system.process(pid)
        return info is not None and not info.zombie

    # Long-lived children

    def ask(self, scope: OwnerScope, options: CheckOptions) -> None:
        """Ask the children of wider fixtures what the scope's owner has left in them."""
        if scope not in self._answers and self._wants_children(scope.owner):
            with options.pause_timeout():
                self._answers[scope] = self._context.patches.notify(CHECK, self._ask, scope.owner, options.grace) or []

    def _ask(self, owner: Owner, grace: float) -> list[Finding]:
        family = self._family
        family.catch_up()
        self._hand_to_fixtures(owner)
        asked = {
            child: launch
            for launch in family.launches.values()
            if family.top_of(launch).owner != owner and launch.owner != owner
            for child in family.pythons_of(launch)
            if child.listening
        }
        for child in asked:
            child.answers.clear()

        def unanswered() -> list[Child]:
            family.catch_up()
            waiting = [child for child in asked if owner not in child.answers and child.listening]
            return [child for child in waiting if self._is_running(child.pid)]

        self._order_check(owner, list(asked), grace, at_once=False)
        _wait_while(lambda: any(not child.silent for child in unanswered()), grace)
        if busy := [child for child in unanswered() if not child.checking]:
            self._order_check(owner, busy, grace, at_once=True)
            _wait_while(lambda: any(not (child.silent or child.checking) for child in unanswered()), _SECONDS_TO_NOTICE)
        _wait_while(lambda: any(child.checking for child in unanswered()), grace + _SECONDS_TO_CHECK)

        findings = [finding for child in asked for finding in child.answers.get(owner, ())]
        for child in unanswered():
            child.silent = True
            reason, fix = "it stayed in native code, and did not answer", "Have it wait for tasks on a Queue or a Pipe."
            findings.append(replace(verdicts.unchecked(asked[child], child.pid, reason, fix), owner=owner))
        return findings

    def _order_check(self, owner: Owner, children: list[Child], grace: float, *, at_once: bool) -> None:
        if self._family.launches:
            self._orders.post(Check(owner, tuple(child.pid for child in children), grace, at_once))
            self._signal(children)

    def _hand_to_fixtures(self, owner: Owner) -> None:
        """A pool may start its workers in a test. The monitor has given them to the fixture that holds the pool."""
        family = self._family
        # A process that was started inside another fixture's child is not handed over: it is a leak in that child.
        launches = [launch for launch in family.launches.values() if family.top_of(launch).owner == owner]
        running = [each for each in launches if each.owner == owner and family.process_of(each).status is None]
        for launch in running:
            launch.owner = self._holder_of(family.top_of(launch).record.pid) or owner

    def _holder_of(self, pid: int | None) -> Owner | None:
        for item in reversed(self._monitor.known()):
            if item.rank is Rank.PROCESS and ("number", pid) in item.handles():
                return item.creation.scope.owner
        return None

    # The verdict

    def check(self, scope: OwnerScope, options: CheckOptions, own: list[Finding]) -> list[Finding]:
        """`own` is what the monitor has found in this process. Returns that, and what was found in the children."""
        self.ask(scope, options)
        found = self._answers.pop(scope, [])
        if self._wants_children(scope.owner):
            with options.pause_timeout():
                found += self._context.patches.notify(CHECK, self._judge_launches, scope.owner, options.grace) or []
        # A finding about a child's exit says more than the note about its status.
        explained = {process.pid for finding in found if finding.kind == "exit" for process in finding.processes}
        notes = [each for each in own if each.subject == UNREAD_STATUS]
        needless = [note for note in notes if all(process.pid in explained for process in note.processes)]
        own = [each for each in own if each not in needless]
        return own + [options.decide(finding) for finding in verdicts.merged(found)]

    def _judge_launches(self, owner: Owner, grace: float) -> list[Finding]:
        family = self._family
        family.catch_up()
        for child in family.children.values():
            child.listening = child.listening and self._is_running(child.pid)
        # A pool that the owner has left running is a leak already. Later tests may use it, so it is still asked.
        launches = [
            launch
            for launch in family.launches.values()
            if launch.owner == owner and not any(child.listening for child in family.pythons_of(launch))
        ]
        findings = [finding for launch in launches for finding in self._judge(launch)]
        left = [each for launch in launches for child in family.pythons_of(launch) for each in child.left or ()]
        # A script's resource tracker unlinks its segments a moment after its end.
        _wait_while(lambda: any(each.kind == "shm" for each in verdicts.outliving(left)), grace)
        findings += [replace(finding, owner=owner) for finding in verdicts.outliving(left)]
        for launch in launches:
            for child in family.pythons_of(launch):
                shutil.rmtree(self._options.mailbox(child.pid).path, ignore_errors=True)
            family.forget(launch)
        return findings

    def _judge(self, launch: Launch) -> Iterator[Finding]:
        record, family = launch.record, self._family
        process, pythons = family.process_of(launch), family.pythons_of(launch)
        stopped_early = process.status is None or process.status < 0
        if record.obstacle:
            yield verdicts.unchecked(launch, record.pid, record.obstacle, "Run it without that flag, if you can.")
        elif record.is_python and not (pythons or stopped_early):
            fix = "It needs Python 3.10 or later. In a shell, add to PYTHONPATH and don't replace it."
            yield verdicts.unchecked(launch, record.pid, "the plugin did not start in it", fix)
        for child in pythons:
            for check, fault in child.faults.items():
                reason = f"a fault switched off {check}: {fault.message}"
                yield verdicts.unchecked(launch, child.pid, reason, "Please report this as a bug in the plugin.")
            if child.work and child.work.succeeded and self._options.exit_timeout:
                yield from self._judge_exit(child, launch, is_last=child is pythons[-1])
            if child.status is not None and child.status > 0:
                child.left = []  # its work has failed after all, by `sys.exit(1)`

    def _judge_exit(self, child: Child, launch: Launch, *, is_last: bool) -> Iterator[Finding]:
        family, shell = self._family, self._family.process_of(launch)
        if child.status is None and shell is not child and shell.status is not None:
            child.status = verdicts.status_through_shell(shell.status) if is_last else 0
            child.stderr = stderr_at_exit(child.pid, self._options, self._context.system)
        if child.status is not None:
            piped = shell.piped or family.process_of(family.top_of(launch)).piped
            mailbox = self._options.mailbox(child.pid)
            yield from verdicts.exit_findings(child, launch, piped, mailbox, self._context.sources)
        elif self._context.system.process(child.pid) is None:  # otherwise it is a leak, and reported as one
            yield verdicts.unchecked(launch, child.pid, "nobody waited for its exit", "Wait for it: process.join().")


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline, pause = unmocked.monotonic() + seconds, 0.0002
    while condition() and unmocked.monotonic() < deadline:
        unmocked.sleep(pause)
        pause = min(2 * pause, 0.02)
