"""Evidence gathered while the tests run, which can name the cause of a bad exit without a replay."""

from __future__ import annotations

import atexit
import functools
from types import FunctionType, MethodType

from pytest_torchguard.blame.ledger import Ledger
from pytest_torchguard.shutdown.mailbox import Evidence, ExitManifest
from pytest_torchguard.system.unmocked import unmocked
from pytest_torchguard.trackers.births import NOBODY, Birth


class Clues:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._callbacks: dict[object, Birth | None] = {}
        ledger.scene.patches.after("exit", atexit, "register", self._registered)

    def _registered(self, callback: object, /, *args: object, **kwargs: object) -> None:
        birth = self._ledger.scene.birth()
        self._note(id(callback), birth)
        while type(callback) in (functools.partial, MethodType):
            callback = callback.func if isinstance(callback, functools.partial) else callback.__func__  # type: ignore[attr-defined]
        if type(callback) is FunctionType:
            self._note((callback.__code__.co_filename, callback.__code__.co_name), birth)

    def _note(self, key: object, birth: Birth) -> None:
        """A key that two owners share proves nothing."""
        earlier = self._callbacks.setdefault(key, birth)
        if earlier is not None and earlier.tenure.owner != birth.tenure.owner:
            self._callbacks[key] = None

    def _clue(self, birth: Birth | None) -> Evidence | None:
        # An import inside a test needs that test, which only a replay can name.
        if birth is None or birth.tenure is NOBODY or birth.tenure.owner.name.startswith("import "):
            return None
        sources = self._ledger.scene.sources
        return Evidence(birth.tenure.owner, sources.origin(birth.stack), sources.frames(birth.stack))

    def add_to(self, manifest: ExitManifest) -> None:
        scene = self._ledger.scene
        manifest.callbacks = {key: self._clue(birth) for key, birth in self._callbacks.items()}
        for thread in unmocked.threads():
            if not thread.daemon and thread.ident and (clue := self._clue(scene.births.of_threads.get(thread))):
                manifest.threads[thread.ident] = clue
        left = [suspect.birth for suspect in self._ledger.alive(self._ledger.known())]
        for birth in left:
            if birth.whole and (instance := birth.whole.ref()) is not None:
                if birth.whole.reported or birth.whole.maker.kind in scene.off:
                    manifest.reported |= {id(instance), birth.whole.file}
                elif clue := self._clue(birth):
                    manifest.objects[id(instance)] = clue
        births = [*left, *filter(None, self._callbacks.values())]
        manifest.suspects = {birth.tenure.owner.name for birth in births}
