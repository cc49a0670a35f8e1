"""The ledger: which owner was running when each suspect appeared."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from pytest_torchguard.model import Owner
from pytest_torchguard.system.imports import CHECK as IMPORT_TRACKING
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.base import Facts, Suspect
from pytest_torchguard.trackers.births import NOBODY, Tenure
from pytest_torchguard.trackers.registry import TRACKERS, Registration
from pytest_torchguard.trackers.scene import Scene

_REMEMBERED = 10_000
_PRUNE_EVERY = 4096

_Poll = tuple[str, Callable[[], Iterable[Suspect]]]


class Ledger:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        #: The wider fixtures that are set up, the oldest first.
        self.fixtures: list[Tenure] = []
        self._running = [NOBODY]
        #: What closed owners left behind, to explain later failures with.
        self._past: collections.deque[Suspect] = collections.deque(maxlen=_REMEMBERED)
        self._polls: list[_Poll] = []
        self._polls_when_quiet: list[_Poll] = []
        self._polling = False
        with scene.faults.contained(IMPORT_TRACKING):
            scene.imports.install(self._import_begins)
        for registration in TRACKERS:
            start = functools.partial(self._start, registration)
            scene.imports.when_loaded(registration.module, registration.needs, start)

    def _start(self, registration: Registration, needed: object) -> None:
        scene, tracker = self.scene, registration.load()
        if not all(kind in scene.off for kind in tracker.kinds):
            with scene.faults.contained(tracker.kinds[0]):
                self._polls.append((tracker.kinds[0], tracker(scene).poll))
                if registration.always:
                    self._polls_when_quiet.append(self._polls[-1])

    def poll(self) -> None:
        """Charge what has appeared since the last poll to its owner."""
        if self._polling:
            return
        self._polling, faults, patches, cut_short = True, self.scene.faults, self.scene.patches, False
        try:
            quiet = not patches.stirred and self.scene.system.is_quiet()
            if not quiet:
                patches.stirred = False
            if faults:
                self.scene.imports.catch_up()
            for name, poll in self._polls_when_quiet if quiet else self._polls:
                if name in faults:
                    continue
                try:
                    for suspect in poll():
                        self.charge(suspect, suspect.birth.tenure)
                except Exception as error:
                    faults.record(name, error)
                    cut_short |= name not in faults  # by a signal handler, through no fault of the tracker
        except BaseException:  # a timeout, for one
            patches.stirred = True
            raise
        finally:
            self._polling = False
        if cut_short:
            patches.stirred = True
            self.poll()

    def charge(self, suspect: Suspect, tenure: Tenure) -> None:
        if tenure.open:
            suspect.birth.tenure = tenure
            tenure.suspects.append(suspect)
            if len(tenure.suspects) % _PRUNE_EVERY == 0:  # a server fixture sees connections come and go
                tenure.suspects = self._worth_keeping(tenure.suspects)

    def enter(self, tenure: Tenure) -> None:
        self.poll()
        self._running.append(tenure)
        self.scene.current, self.scene.runner = tenure, unmocked.get_ident()

    def leave(self, tenure: Tenure, *, polled: bool = False) -> None:
        if not polled:
            self.poll()
        if tenure in self._running:
            self._running.remove(tenure)
        self.scene.current = self._running[-1]

    @contextlib.contextmanager
    def running(self, tenure: Tenure) -> Iterator[None]:
        self.enter(tenure)
        try:
            yield
        finally:
            self.leave(tenure)

    def close(self, tenure: Tenure) -> None:
        tenure.open, tenure.roots = False, list
        if tenure.suspects:
            self._past += self._worth_keeping(tenure.suspects)
            tenure.suspects = []

    def _worth_keeping(self, suspects: list[Suspect]) -> list[Suspect]:
        return [suspect for suspect in suspects if not suspect.held or self.is_alive(suspect)]

    def _import_begins(self, module: str) -> Callable[[], None] | None:
        """What a module makes while it is imported is its own."""
        scene = self.scene
        outside = scene.current.owner.type not in ("test", "fixture")
        if outside or self._polling or unmocked.get_ident() != scene.runner:
            return None
        tenure = Tenure(Owner("collection", f"import {module}"))
        self.enter(tenure)

        def end() -> None:
            self.leave(tenure)
            self.close(tenure)

        return end

    def known(self) -> list[Suspect]:
        """Every suspect of every owner, roughly the oldest first."""
        tenures = dict.fromkeys([*self.fixtures, *self._running])
        return [*self._past, *(suspect for tenure in tenures for suspect in tenure.suspects)]

    def is_alive(self, suspect: Suspect) -> bool:
        try:
            return suspect.kind not in self.scene.faults and suspect.alive()
        except Exception as error:
            self.scene.faults.record(suspect.kind, error)
            return False

    def alive(self, suspects: Iterable[Suspect]) -> list[Suspect]:
        return [suspect for suspect in suspects if self.is_alive(suspect)]

    def describe(self, suspect: Suspect) -> Facts | None:
        with self.scene.faults.contained(suspect.kind):
            return suspect.describe()
        return None

    def levels(self) -> dict[str, int]:
        levels = {}
        for kind, gauge in self.scene.gauges.items():
            with self.scene.faults.contained(kind):
                levels[kind] = gauge()
        return levels
