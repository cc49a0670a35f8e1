"""The guard inside one child. It checks what the child leaves, and tells pytest's process."""

import atexit
import contextlib
import os
import sys
import threading
from types import TracebackType
from typing import Any

from pytest_torchguard.blame.scopes import Scopes
from pytest_torchguard.children.launching import Launcher
from pytest_torchguard.children.leftovers import pack
from pytest_torchguard.children.records import (
    CHECK,
    Channel,
    ChildConfig,
    HandlersRan,
    Started,
    Switch,
    SwitchedOff,
    WorkEnded,
)
from pytest_torchguard.children.statuses import StderrPosition
from pytest_torchguard.children.tasks import Tasks
from pytest_torchguard.children.waits import Waits
from pytest_torchguard.exit.recorder import EvidenceCollector, have_exit_timed, record_ignored_errors
from pytest_torchguard.exit.records import ExitManifest
from pytest_torchguard.kinds import KINDS
from pytest_torchguard.model import ChildProcess
from pytest_torchguard.system.exceptions import chain_of
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import MULTIPROCESSING
from pytest_torchguard.system.patching import Call
from pytest_torchguard.system.ranks import rank_in
from pytest_torchguard.system.source_files import CodeOrigin
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.tracking.context import TrackingOptions


def guard_new_interpreter(config_file: str, is_script: bool) -> None:
    guard = ChildGuard(*Channel(config_file).unread())
    if is_script:
        guard.watch_script()
    else:
        guard.await_process()


def guard_fork(config: ChildConfig, process: Any) -> None:
    followed_by_parent = tuple(name for name, kind in KINDS.loaded.items() if kind.follows_forks)
    ChildGuard(config, also_off=followed_by_parent).watch_process(process)


class _SharedFaults(Faults):
    """pytest's process hears of each fault at once, since the child may not live to tell it later."""

    def __init__(self, to_parent: Channel) -> None:
        self._to_parent = to_parent

    def record(self, check: str, error: Exception) -> None:
        super().record(check, error)
        with contextlib.suppress(OSError):
            self._to_parent.append(SwitchedOff(unmocked.getpid(), dict(self)))


class ChildGuard:
    """Its patches keep it alive."""

    def __init__(self, config: ChildConfig, also_off: tuple[str, ...] = ()) -> None:
        options = config.options
        self._config = config
        self._to_parent = options.to_parent()
        self._pid = unmocked.getpid()
        self._name = " ".join(["python", *map(os.path.basename, sys.argv[:1])])
        self._rank: int | None = None
        self._succeeded: bool | None = None
        self._handlers_ran = False
        self._faults = _SharedFaults(self._to_parent)
        off = {*options.kinds_off, *also_off}
        tracking = TrackingOptions(options.root, off, hide_reported_errors=False, cleanup=options.cleanup)
        self._scopes = Scopes(tracking, self._faults)
        self._scopes.context.system.close()  # the child would see the descriptors that make a poll quicker
        self._patches = self._scopes.context.patches
        self._tasks = Tasks(self._scopes, config, self._process)

        # Registered first, so that it runs last. A fork ends by `os._exit`, without running any exit handler
        # (cpython Lib/multiprocessing/popen_fork.py).
        atexit.register(self._patches.notify, CHECK, self._after_handlers)
        self._patches.wrap(os, "_exit", self._wrap_exit)
        self._evidence = EvidenceCollector(self._scopes)
        Launcher(
            self._scopes.context,
            options,
            wants_children=lambda owner: owner.type in ("test", "fixture"),
            guard_fork=guard_fork,
            own_config=config,
        )
        self._to_parent.append(Started(self._pid, config.launch))

    # A script

    def watch_script(self) -> None:
        Waits(self._scopes.context, self._config.options, self._tasks)
        # Python calls this first at exit, and the hook for an error that ends a script (cpython Python/pylifecycle.c,
        # Python/pythonrun.c).
        self._patches.wrap(threading, "_shutdown", self._wrap_shutdown)
        self._patches.wrap(sys, "excepthook", self._wrap_excepthook)
        self._patches.set(sys, "__excepthook__", sys.excepthook)  # libraries compare the two, to find a custom hook

    def _wrap_shutdown(self, shutdown: Call) -> Call:
        def wrapper() -> None:
            raised = getattr(sys, "last_value", None) is not None
            self._patches.notify(CHECK, self._work_ended, succeeded=not raised, status_known=False)
            shutdown()

        return wrapper

    def _wrap_excepthook(self, excepthook: Call) -> Call:
        def wrapper(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            self._patches.notify(CHECK, self._hide_our_frames, error)
            excepthook(kind, error, traceback)

        return wrapper

    # A multiprocessing Process

    def await_process(self) -> None:
        """The `Process` has yet to be unpickled."""

        def watch(process: Any, *args: object, **kwargs: object) -> None:
            self.watch_process(process)

        # `_main` calls this on the unpickled Process, and it calls `run` (cpython Lib/multiprocessing/spawn.py).
        for package in MULTIPROCESSING:
            self._scopes.context.imports.when_loaded(
                CHECK,
                f"{package}.process",
                lambda module: self._patches.before(CHECK, module.BaseProcess, "_bootstrap", watch),
            )

    def watch_process(self, process: Any) -> None:
        module = str(getattr(getattr(process, "_target", None), "__module__", ""))
        self._name = process.name
        if module == "torch.multiprocessing.spawn":
            self._rank = process._args[1]
        Waits(self._scopes.context, self._config.options, self._tasks, module)
        run, attributes = process.run, vars(process)

        def wrapper() -> None:
            del attributes["run"]
            try:
                run()
            except BaseException as error:
                succeeded = isinstance(error, SystemExit) and error.code in (None, 0)
                self._patches.notify(CHECK, self._work_ended, succeeded=succeeded, status_known=True)
                self._patches.notify(CHECK, self._hide_our_frames, error)
                raise
            self._patches.notify(CHECK, self._work_ended, succeeded=True, status_known=True)

        attributes["run"] = wrapper

    def _hide_our_frames(self, error: BaseException) -> None:
        """The traceback that is about to be printed must be as without the guard."""
        code_origin = self._scopes.context.sources.code_origin
        for link in chain_of(error):
            entries, entry = [], link.__traceback__
            while entry is not None:
                if code_origin(entry.tb_frame.f_code.co_filename) is not CodeOrigin.PLUGIN:
                    entries.append(entry)
                entry = entry.tb_next
            for outer, inner in zip([None, *entries], [*entries, None], strict=True):
                if outer is None:
                    link.__traceback__ = inner
                else:
                    outer.tb_next = inner

    # The exit

    def _work_ended(self, *, succeeded: bool, status_known: bool) -> None:
        self._succeeded = succeeded
        self._tasks.can_follow = False
        self._scopes.poll()
        manifest = ExitManifest(0, self._config.options.exit_timeout)
        if succeeded and manifest.timeout:
            self._evidence.add_to(manifest)
            with contextlib.suppress(OSError):  # out of descriptors: the status is still judged
                self._record_exit(manifest)
        time = unmocked.monotonic()
        self._to_parent.append(WorkEnded(self._pid, self._process(), succeeded, status_known, manifest, time))

    def _record_exit(self, manifest: ExitManifest) -> None:
        mailbox, watcher = self._config.options.mailbox(self._pid), self._config.options.watcher
        os.mkdir(mailbox.path)
        mailbox.post("stderr position", StderrPosition.now(self._scopes.context.system))
        record_ignored_errors(mailbox.log("errors").open())
        if watcher and self._is_due_to_end():
            have_exit_timed(watcher, mailbox, manifest)

    def _is_due_to_end(self) -> bool:
        """A fixture's server may go on in a non-daemon thread after its main thread has ended. That is no hang."""
        config = self._config
        if config.owner.type == "test":
            return True
        requests = config.options.requests(config.requests_from).unread()
        switches = [request for request in requests if isinstance(request, Switch)]
        return Switch(config.owner, is_fixture_teardown=True) in switches

    def _wrap_exit(self, end_now: Call) -> Call:
        def wrapper(status: int) -> None:
            self._patches.notify(CHECK, self._after_handlers)
            end_now(status)

        return wrapper

    def _after_handlers(self) -> None:
        """This late, because an exit handler may yet destroy the process group."""
        if self._handlers_ran or not self._succeeded:
            return
        self._handlers_ran = True
        self._scopes.poll()
        context = self._scopes.context
        tracked = [item for scope in (self._tasks.start_up, *self._tasks.by_owner.values()) for item in scope.tracked]
        # A wait, a collection or a search would change how the child exits, so pytest's process does the check.
        left = context.alive(item for item in tracked if KINDS[item.kind].in_children == "tasks and exit")
        packed = [(context.ask(item, b"", pack, item), item.creation.stack) for item in left]
        self._to_parent.append(HandlersRan(self._pid, [each for each in packed if each[0]]))

    def _process(self) -> ChildProcess:
        distributed = sys.modules.get("torch.distributed.distributed_c10d")
        if distributed and distributed.is_initialized():
            self._rank = distributed.get_rank()
        elif self._rank is None and (rank := rank_in(os.environ)):
            self._rank = rank.number
        return ChildProcess(self._pid, self._name, self._rank)
